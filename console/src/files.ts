/** Attachments: the references that events hold, and the files that a person chooses in a form. */

import { isObject } from "./json";

export const BLOB = "handfast.blob";

export interface Reference {
  kind: typeof BLOB;
  name: string;
  content_type: string;
  size: number;
  sha256: string;
}

/** Anything more than a reference is shown as it is, so that a link never hides a value. */
export function isReference(value: unknown): value is Reference {
  return (
    isObject(value) &&
    value.kind === BLOB &&
    Object.keys(value).length === 5 &&
    typeof value.name === "string" &&
    typeof value.content_type === "string" &&
    typeof value.size === "number" &&
    typeof value.sha256 === "string" &&
    /^[0-9a-f]{64}$/.test(value.sha256)
  );
}

const chosen = new Map<string, File>();

/** A form's value names the file and does not hold it, so that it stays small and can be edited as JSON. */
export function choose(file: File) {
  const key = String(chosen.size + 1);
  chosen.set(key, file);
  return { kind: BLOB, name: file.name, ...(file.type ? { content_type: file.type } : {}), chosen_file: key };
}

export function chosenIn(value: unknown): File | undefined {
  return isObject(value) && value.kind === BLOB ? chosen.get(String(value.chosen_file)) : undefined;
}

/** Write a value as JSON, with the bytes of each chosen file in its place. */
export async function withFiles(body: unknown): Promise<string> {
  const wanted = new Set<File>();
  const text = JSON.stringify(body, (_, value) => {
    const file = chosenIn(value);
    if (file) wanted.add(file);
    return value;
  });
  if (!wanted.size) return text;
  const contents = new Map(await Promise.all([...wanted].map(async (file) => [file, await base64Of(file)] as const)));
  return JSON.stringify(body, (_, value) => {
    const file = chosenIn(value);
    return file ? { ...value, chosen_file: undefined, base64: contents.get(file) } : value;
  });
}

function base64Of(file: File): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(file.size ? String(reader.result).replace(/^data:.*;base64,/, "") : "");
    reader.onerror = () => reject(`${file.name} cannot be read. Choose it again.`);
    reader.readAsDataURL(file);
  });
}
