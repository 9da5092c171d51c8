import * as React from 'react';

/** A message of the server's, which has commands and settings in backticks. All of it stays text. */
export function Words({ text }: { text: string }) {
  return <>{text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))}</>;
}
