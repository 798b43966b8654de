/** What a form needs to know of a JSON Schema. */

import { BLOB } from "../files";
import { hasParts, isObject, same } from "../json";
import type { Json, Schema } from "../types";

export type Kind = "choice" | "text" | "number" | "object" | "list" | "union" | "file" | "json";

export interface Shape {
  kind: Kind;
  schema: Schema;
  nullable: boolean;
  choices: Json[];
  members: Schema[];
}

function resolved(schema: Schema, root: Schema): Schema {
  const { $ref, ...own } = schema;
  return $ref ? { ...root.$defs?.[$ref.split("/").pop()!], ...own } : schema;
}

function isBase64(schema: Schema): boolean {
  return Object.keys(schema.properties ?? {}).join() === "base64";
}

/** An attachment's schema is that of a reference, or a union of that and a file in base64. */
function isFile(schema: Schema): boolean {
  return schema.properties?.kind?.const === BLOB || (schema.anyOf?.every(isFile) ?? false);
}

export function shapeOf(given: Schema, root: Schema): Shape {
  const { anyOf, oneOf, ...outer } = resolved(given, root);
  const all = (anyOf ?? oneOf ?? [outer.type].flat().map((type) => ({ type }))).map((one) => resolved(one, root));
  const nullable = all.some((member) => member.type === "null");
  // Bytes may also travel as `{"base64": ...}`, but a person types them as text.
  const takesBytes = all.some((member) => member.format === "binary");
  const members = all.filter((member) => member.type !== "null" && !(takesBytes && isBase64(member)));
  if (isFile(outer) || (members.length > 0 && members.every(isFile))) {
    return { kind: "file", schema: { description: outer.description }, nullable, choices: [], members };
  }
  if (members.length === 1 && members[0].anyOf) {
    // An optional Decimal is a union within a union, and gets the same box as a required one.
    const inner = shapeOf({ ...members[0], ...outer }, root);
    return { ...inner, nullable: nullable || inner.nullable };
  }
  if (members.length > 1) {
    const areObjects = members.every((member) => member.properties && !isFile(member));
    const takesText = members.some((member) => member.type === "string" && !member.enum && !("const" in member));
    const isDecimal = members.length === 2 && members.some((member) => member.type === "number");
    const kind = areObjects ? "union" : takesText && isDecimal ? "text" : "json";
    return { kind, schema: outer, nullable, choices: [], members };
  }
  const schema = { ...members[0], ...outer, type: members[0]?.type };
  const listed = "const" in schema ? [schema.const] : schema.type === "boolean" ? [true, false] : schema.enum;
  return { kind: listed ? "choice" : kindOf(schema), schema, nullable, choices: listed ?? [], members };
}

function kindOf(schema: Schema): Kind {
  if (schema.type === "string") return "text";
  if (schema.type === "integer" || schema.type === "number") return "number";
  if (schema.type === "array" && isObject(schema.items) && !schema.prefixItems) return "list";
  return schema.properties ? "object" : "json";
}

/** What a field holds while nobody has filled it in. `undefined` leaves it out, so that the model's default applies. */
export function blank(given: Schema, root: Schema, required: boolean, depth = 0): Json {
  const { kind, schema, nullable, choices } = shapeOf(given, root);
  if (kind === "choice" && choices.length === 1 && !nullable) return choices[0];
  // A default that a hint cannot tell is put in the form, so that nothing is recorded that the person did not see.
  if (hasParts(schema.default)) return schema.default;
  if (!required || depth > 8) return undefined;
  if (nullable) return null;
  if (kind !== "object") return kind === "list" ? [] : undefined;
  const fields = Object.entries(schema.properties!);
  return Object.fromEntries(
    fields.map(([key, field]) => [key, blank(field, root, schema.required?.includes(key) ?? false, depth + 1)]),
  );
}

/** Which of a union's members a value is of, or -1. */
export function memberOf(value: Json, members: Schema[], root: Schema): number {
  if (!isObject(value)) return -1;
  const fits = (key: string, field?: Schema) => {
    const choices = field ? shapeOf(field, root).choices : [];
    return field && (choices.length !== 1 || same(choices[0], value[key]));
  };
  return members.findIndex((member) => Object.keys(value).every((key) => fits(key, member.properties![key])));
}

export function hint(schema: Schema): string {
  const limits = { minimum: "at least", exclusiveMinimum: "over", maximum: "at most", exclusiveMaximum: "under" };
  const bounds = Object.entries(limits).flatMap(([key, words]) =>
    key in schema ? [`${words} ${JSON.stringify(schema[key as keyof Schema])}`] : [],
  );
  const whole = schema.type === "integer" ? ["a whole number"] : [];
  const fallback =
    schema.default == null || hasParts(schema.default) ? [] : [`${JSON.stringify(schema.default)} if left empty`];
  const rules = [...whole, ...bounds, ...fallback].join(", ");
  return [schema.description, rules && `${rules[0].toUpperCase()}${rules.slice(1)}.`].filter(Boolean).join(" ");
}
