/** The section that shows each cell's connections. */

import * as React from 'react';

import { count, size } from '../text';
import type { LogEntry, Status } from '../types';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, List, Note, Problem, Row, Section, Tag } from '../ui/parts';

const LATEST = 200;
const TONES = { allowed: 'good', blocked: 'bad', failed: 'warn', withheld: 'warn' } as const;

interface Props {
  sandbox: Status;
  reveal: (cellId: string) => void;
}

export function Activity(props: Props) {
  return (
    <Section title="Network activity">
      <Log {...props} />
    </Section>
  );
}

function Log({ sandbox, reveal }: Props) {
  const api = useModel().api.of(sandbox.id);
  // An allowed connection has no event.
  const { data, problem } = useLoaded(
    sandbox.id,
    () => api.get<{ entries: LogEntry[] }>('net/log', { limit: LATEST }),
    {
      after: ['executed', 'command-run', 'permission-violated'],
      everyMs: 5000,
    },
  );
  const cells = new Map<string, LogEntry[]>();
  for (const entry of data?.entries ?? []) {
    const key = JSON.stringify([entry.cell, entry.cell_id]);
    cells.set(key, [...(cells.get(key) ?? []), entry]);
  }
  return (
    <>
      <Problem text={problem} />
      {data?.entries.length === 0 && <Note>No connection has been made.</Note>}
      {[...cells].reverse().map(([key, entries]) => {
        const { cell, cell_id } = entries[0]!;
        const name = cell === null ? 'Outside any cell' : `Cell [${cell}]`;
        return (
          <div key={key} role="group" aria-label={name}>
            <h4>
              {cell_id ? (
                <Action label={`Go to ${name}`} look="link" run={() => reveal(cell_id)}>
                  {name}
                </Action>
              ) : (
                name
              )}
            </h4>
            <List>
              {entries.map((entry, index) => (
                <Row
                  key={index}
                  name={entry.port === null ? entry.host : `${entry.host}:${entry.port}`}
                  detail={describe(entry)}
                  aside={<Tag tone={TONES[entry.decision]}>{entry.decision}</Tag>}
                />
              ))}
            </List>
          </div>
        );
      })}
      {data?.entries.length === LATEST && (
        <Note>
          These are the latest {LATEST}. <code>jupyter sandbox net log</code> has them all.
        </Note>
      )}
    </>
  );
}

function describe(entry: LogEntry): string {
  if (entry.decision !== 'allowed') {
    const why = entry.decision === 'blocked' ? entry.reason.replaceAll('_', ' ') : entry.reason;
    return `${count(entry.count, 'attempt')} · ${why}`;
  }
  const secrets = entry.secrets.length ? [`with ${entry.secrets.join(', ')}`] : [];
  return [count(entry.count, 'connection'), `↑ ${size(entry.sent)}`, `↓ ${size(entry.received)}`, ...secrets].join(
    ' · ',
  );
}
