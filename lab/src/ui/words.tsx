import * as React from 'react';

/** Shows a server message, with the parts in backticks as code. Nothing in it becomes markup. */
export function Words({ text }: { text: string }) {
  return <>{text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))}</>;
}
