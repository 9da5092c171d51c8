/** Formatting numbers and untrusted text for display. */

/** Control characters, and invisible characters that reorder or hide the text around them. */
const INVISIBLE = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
// eslint-disable-next-line no-control-regex
const COLOURS = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function plain(text: string, keep = ''): string {
  return text.replace(INVISIBLE, found =>
    keep.includes(found) ? found : `\\u{${found.codePointAt(0)!.toString(16)}}`,
  );
}

/** Returns a program's output without colours, with each line as its last carriage return left it. */
export function plainLog(text: string): string {
  const lines = text.replace(COLOURS, '').split(/\r*\n/);
  return plain(lines.map(line => line.split('\r').findLast(Boolean) ?? '').join('\n'), '\n\t');
}

export function cut(text: string, length: number): string {
  return text.length > length ? `${text.slice(0, length - 1)}…` : text;
}

/** Shortens a text from the start, so that a path keeps its name and nearest folders. */
export function cutStart(text: string, length: number): string {
  return text.length > length ? `…${text.slice(1 - length)}` : text;
}

export function count(number: number, noun: string, plural = `${noun}s`): string {
  return `${number.toLocaleString()} ${number === 1 ? noun : plural}`;
}

export function size(bytes: number): string {
  const units = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  const amount = bytes / 1024 ** power;
  return `${Number(amount.toFixed(amount < 10 ? 1 : 0))} ${units[power]}`;
}

export function formatTime(seconds: number): string {
  const date = new Date(seconds * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { timeStyle: 'short', dateStyle: isToday ? undefined : 'medium' });
}

/** Splits a list as people type it, with spaces or commas. */
export function words(text: string): string[] {
  return text.split(/[\s,]+/).filter(Boolean);
}

export function baseName(path: string): string {
  return path.slice(path.lastIndexOf('/') + 1);
}

export function messageOf(error: unknown): string {
  return plain(error instanceof Error ? error.message : String(error), '\n');
}
