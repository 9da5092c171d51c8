/** The section that lists the changes that wait for review. */

import * as React from 'react';

import { count, plain } from '../text';
import type { Diff, Status } from '../types';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, List, Note, Problem, Row, Section } from '../ui/parts';
import { ChangeTags, review } from './review';

const TITLE = 'Pending changes';
const MAX_ROWS = 200;

export function Changes({ sandbox }: { sandbox: Status }) {
  return sandbox.workspace_mode === 'review' ? (
    <Pending sandbox={sandbox} />
  ) : (
    <Section title={TITLE}>
      <Note>
        To hold the code's changes until you apply them, set <code>workspace = "review"</code> in sandbox.toml and
        restart the kernel.
      </Note>
    </Section>
  );
}

function Pending({ sandbox }: { sandbox: Status }) {
  const { id } = sandbox;
  const model = useModel();
  const api = model.api.of(id);
  const { data, problem, reload } = useLoaded(id, () => api.get<Diff>('diff'), {
    after: ['executed', 'command-run', 'job-ended', 'file-written', 'reset', 'restored', 'reviewed'],
  });
  const changes = data?.changes ?? [];
  const open = (paths: string[]) => review(api, model.labelOf(sandbox), paths).finally(reload);
  return (
    <Section title={TITLE} count={changes.length} startsOpen>
      <Problem text={problem} />
      <div className="sk-Scroller">
        <List empty={data && 'Nothing waits for review.'}>
          {changes.slice(0, MAX_ROWS).map(change => (
            <Row
              key={change.path}
              name={
                <Action label={`Review ${plain(change.path)}`} look="link" run={() => open([change.path])}>
                  {plain(change.path)}
                </Action>
              }
              aside={<ChangeTags change={change} />}
            />
          ))}
        </List>
      </div>
      {changes.length > MAX_ROWS && <Note>And {count(changes.length - MAX_ROWS, 'other file')}.</Note>}
      {changes.length > 0 && (
        <div className="sk-Buttons">
          <Action label="Review all changes" look="accent" run={() => open([])}>
            Review all…
          </Action>
        </div>
      )}
    </Section>
  );
}
