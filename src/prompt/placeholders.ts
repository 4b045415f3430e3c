import { anyOf, type Markup } from "./markup";

/**
 * Text goes through a template with placeholders in it, and comes out with its origin known. They are
 * noncharacters around digits, which trimming, splitting, changing case and `tojson` all leave alone.
 */
const ESCAPE = "\uFDD0";
const MARK = "\uFDD1";
const CLOSE = "\uFDD2";
const PLACEHOLDER = /([\uFDD0\uFDD1])(\d+)\uFDD2/g;

export interface Resolved {
  text: string;
  /** The offsets of the characters that were escaped. */
  escaped: ReadonlySet<number>;
  /** The offset of each mark that the template kept. */
  marks: ReadonlyMap<number, number>;
}

/** Hides from the template whatever could form markup. */
export interface Escaper {
  text(given: string): string;
  /** For the names of tools and arguments, which a template may put in brackets. */
  name(given: string): string;
}

export function escaper(markup: Markup): Escaper {
  // NUL would end the text early in llama.cpp's built-in templates.
  const hidden = [...markup.guards, ESCAPE, MARK, CLOSE, "\0"];
  const [inText, inName] = [anyOf(hidden), anyOf([...hidden, ...markup.brackets])];
  // A control token of one character cannot be cut in two, so no tokens can spell it as text.
  const hide = (character: string): string => (markup.isSpelling(character) ? "\uFFFD" : escapeCharacter(character));
  return {
    text: (given) => given.toWellFormed().replace(inText, hide),
    name(given) {
      const name = given.toWellFormed().replace(inName, hide);
      return markup.isWord(given) ? name.replace(/\p{L}/u, escapeCharacter) : name;
    },
  };
}

function escapeCharacter(character: string): string {
  return `${ESCAPE}${character.codePointAt(0)}${CLOSE}`;
}

export function mark(id: number): string {
  return `${MARK}${id}${CLOSE}`;
}

/** Marks the first visible character, so that a template that trims the text still does. */
export function markStart(text: string, id: number): string {
  const indent = text.length - text.trimStart().length;
  return text.slice(0, indent) + mark(id) + text.slice(indent);
}

export function resolvePlaceholders(rendered: string): Resolved {
  const escaped = new Set<number>();
  const marks = new Map<number, number>();
  let removed = 0;
  const text = rendered.replace(PLACEHOLDER, (placeholder, kind, digits, index) => {
    const offset = index - removed;
    const character = kind === ESCAPE ? String.fromCodePoint(Number(digits)) : "";
    if (kind === ESCAPE) escaped.add(offset);
    else if (!marks.has(Number(digits))) marks.set(Number(digits), offset);
    removed += placeholder.length - character.length;
    return character;
  });
  return { text, escaped, marks };
}

/** Whether it has nothing but marks and white space. */
export function isBlank(text: string): boolean {
  return /^(\s|\uFDD1\d+\uFDD2)*$/.test(text.length > 256 ? text.trim().slice(0, 256) : text);
}
