import { defineConfig } from "vite";

const gateway = "http://127.0.0.1:8080";

export default defineConfig({
  base: "./",
  build: {
    outDir: "../handfast/gateway/static",
    emptyOutDir: true,
    chunkSizeWarningLimit: 800,
    cssTarget: ["chrome123", "firefox120", "safari17.5"],
    license: { fileName: "licenses.md" },
  },
  server: { proxy: { "/api": gateway, "/auth": gateway } },
});
