// Prints what the official parser finds wrong with the document on standard input, and the operations that it sees.
import { readFileSync } from "node:fs";
import { Parser } from "@asyncapi/parser";

const { document, diagnostics } = await new Parser().parse(readFileSync(0, "utf8"));
const errors = diagnostics.filter((one) => one.severity === 0).map((one) => `${one.path}: ${one.message}`);
console.log(JSON.stringify({ errors, operations: document?.operations().map((one) => one.id()) }));
