/** JSON that keeps every digit: an id of 19 digits must not be shown, or sent back, as its neighbour. */

interface Raw {
  rawJSON: string;
}

const json = JSON as JSON & { rawJSON?: (text: string) => Raw; isRawJSON?: (value: unknown) => boolean };

export const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

export function isRaw(value: unknown): value is Raw {
  return json.isRawJSON?.(value) ?? false;
}

export function exactNumber(text: string): number | Raw {
  return /^-?\d{16,}$/.test(text) && json.rawJSON ? json.rawJSON(text) : Number(text);
}

export function parse(text: string): any {
  return JSON.parse(text, (_, value, context?: { source?: string }) =>
    typeof value === "number" && context?.source ? exactNumber(context.source) : value,
  );
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !isRaw(value);
}
