import { createRoot } from "react-dom/client";
import { App } from "./App";
import { returnFromProvider, takeTokenFromLink } from "./session";
import "./style.css";

takeTokenFromLink();
addEventListener("hashchange", takeTokenFromLink);
const trouble = await returnFromProvider().catch(() => "The gateway cannot be reached.");
createRoot(document.getElementById("root")!).render(<App trouble={trouble} />);
