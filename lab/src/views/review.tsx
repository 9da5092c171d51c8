/** The review dialog. Apply and Discard send the diff's token, so they affect only what was shown. */

import { Dialog } from '@jupyterlab/apputils';
import * as React from 'react';

import { type Api, hasReason } from '../api';
import { count, plain } from '../text';
import type { Change, Diff, Settled } from '../types';
import { announce, scrollingBody } from '../ui/dialogs';
import { List, Problem, Row, Tag } from '../ui/parts';

const MAX_PATHS = 5000;
const TONES = { added: 'good', modified: undefined, deleted: 'bad' } as const;
const DONE = { apply: 'Applied', discard: 'Discarded' };
const CHANGED = 'because the files changed while you were reading. These are the current changes.';

export async function review(api: Api, label: string, paths: string[], problem = ''): Promise<void> {
  const diff = await api.get<Diff>('diff', { paths });
  const hasConflicts = diff.changes.some(change => change.conflict);
  const dialog = new Dialog({
    title: `Review ${count(diff.changes.length, 'change')} for “${label}”`,
    body: scrollingBody(<DiffView diff={diff} problem={problem} />),
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: 'Discard', actions: ['discard'] }),
      Dialog.okButton({ label: 'Apply', actions: ['apply'] }),
    ],
    defaultButton: 0,
    focusNodeSelector: '.sk-Patch',
    checkbox: hasConflicts ? { label: 'Overwrite the files that I have changed too' } : undefined,
  });
  dialog.addClass('sk-Review');
  const { button, isChecked } = await dialog.launch();
  const [verb] = button.actions as (keyof typeof DONE)[];
  if (!verb) {
    return;
  }
  try {
    const force = verb === 'apply' ? { force: isChecked === true } : {};
    announceResult(DONE[verb], await api.post<Settled>(verb, { paths, as_shown: diff.token, ...force }));
  } catch (error) {
    if (!hasReason(error, 'changed')) {
      throw error;
    }
    await review(api, label, paths, `Nothing was ${DONE[verb].toLowerCase()}, ${CHANGED}`);
  }
}

function announceResult(verb: string, { done, left, saved }: Settled): void {
  const message = `${verb} ${count(done.length, 'change')}${left.length ? `, and left ${left.length}` : ''}.`;
  const lines = [
    ...(saved ? [`The replaced files are kept for 30 days in ${saved}`] : []),
    ...left.slice(0, 20).map(change => `${change.path}: ${change.held}`),
  ];
  announce(left.length ? 'warning' : 'success', message, lines.map(line => plain(line)).join('\n'));
}

export function ChangeTags({ change }: { change: Change }) {
  return (
    <>
      {change.held && <Tag tone="warn">held</Tag>}
      {change.conflict && <Tag tone="warn">conflict</Tag>}
      <Tag tone={TONES[change.kind]}>{change.kind}</Tag>
    </>
  );
}

function DiffView({ diff, problem }: { diff: Diff; problem: string }) {
  return (
    <div className="sk-Review-body">
      <Problem text={problem} />
      <p>
        Apply writes these changes to {plain(diff.folder)}. Discard drops them. The files that either one replaces are
        first copied to a backup folder, which is kept for 30 days.
      </p>
      <div className="sk-Scroller" tabIndex={0} role="group" aria-label="Changed files">
        <List empty="Nothing waits for review.">
          {diff.changes.slice(0, MAX_PATHS).map(change => (
            <Row
              key={change.path}
              name={change.path}
              detail={change.held ?? ''}
              aside={<ChangeTags change={change} />}
            />
          ))}
          {diff.changes.length > MAX_PATHS && <Row name={`And ${diff.changes.length - MAX_PATHS} more`} />}
        </List>
      </div>
      <pre className="sk-Patch" tabIndex={0} role="group" aria-label="Diff">
        {blocks(diff.patch).map(({ kind, lines }, index) => (
          <div key={index} data-kind={kind}>
            {plain(lines.join('\n'), '\n\t')}
          </div>
        ))}
      </pre>
    </div>
  );
}

/** Groups a patch's lines by kind. Hunk lengths are counted, since a file's text may look like a header. */
function blocks(patch: string): { kind: string; lines: string[] }[] {
  const found: { kind: string; lines: string[] }[] = [];
  let before = 0;
  let after = 0;
  for (const line of patch ? patch.split('\n') : []) {
    let kind = 'file';
    if (before > 0 || after > 0) {
      kind = line.startsWith('+') ? 'added' : line.startsWith('-') ? 'deleted' : 'same';
      before -= Number(kind !== 'added');
      after -= Number(kind !== 'deleted');
    } else {
      const hunk = /^@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@$/.exec(line);
      if (hunk) {
        kind = 'hunk';
        before = Number(hunk[1] ?? 1);
        after = Number(hunk[2] ?? 1);
      }
    }
    if (found.at(-1)?.kind !== kind) {
      found.push({ kind, lines: [] });
    }
    found.at(-1)!.lines.push(line);
  }
  return found;
}
