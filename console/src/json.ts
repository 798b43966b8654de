/** The console reads all JSON here, so that it shows and sends every number with the digits that it was given. */

// Older browsers lack these parts of the standard, and would round without a word.
import "core-js/actual/json/parse";
import "core-js/actual/json/raw-json";

export const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/;

/**
 * This holds a number that JavaScript would write differently, such as 12.50 or 9007199254740993. `String` and
 * `JSON.stringify` give its literal, and arithmetic uses the nearest float. Like any object it is truthy, even as 0.0.
 */
class Literal extends Number {
  constructor(private readonly text: string) {
    super(text);
  }

  toString(): string {
    return this.text;
  }

  toJSON(): unknown {
    return (JSON as JSON & { rawJSON(text: string): unknown }).rawJSON(this.text);
  }
}

export function exactNumber(text: string): number | Literal {
  return String(Number(text)) === text ? Number(text) : new Literal(text);
}

export function parse(text: string): any {
  return JSON.parse(text, (_, value, context?: { source: string }) =>
    typeof value === "number" ? exactNumber(context!.source) : value,
  );
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !(value instanceof Literal);
}

export function hasParts(value: unknown): value is Record<string, unknown> | unknown[] {
  return isObject(value) || Array.isArray(value);
}

/** Zeros at the end of a fraction make no difference here, so 1.0 is the same as 1. */
export function same(one: unknown, other: unknown): boolean {
  const written = (value: unknown) =>
    value instanceof Literal ? String(value).replace(/\.0+$|(\.\d*[1-9])0+$/, "$1") : JSON.stringify(value);
  return written(one) === written(other);
}
