/** A diff that holds still while it is read. Apply names it by its token, so nothing else can be applied. */

import { Dialog, Notification } from '@jupyterlab/apputils';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { type Api, ApiError } from '../api';
import { count, plain } from '../text';
import type { Change, Diff, Settled } from '../types';
import { List, Problem, Row, Tag } from '../ui/parts';

/** The most that one request may name. */
const MOST_PATHS = 5000;
const TONES = { added: 'good', modified: undefined, deleted: 'bad' } as const;
const CHANGED = 'Nothing was applied, because the files changed while you were reading. This is how they stand now.';

export async function review(api: Api, paths: string[], problem = ''): Promise<void> {
  const diff = await api.get<Diff>('diff', { paths });
  const hasConflicts = diff.changes.some(change => change.conflict);
  const body = ReactWidget.create(<Shown diff={diff} problem={problem} />);
  // A dialog picks where Tab starts over before React has drawn anything.
  body.node.tabIndex = -1;
  body.node.onfocus = () => body.node.querySelector<HTMLElement>('[tabindex]')?.focus();
  const dialog = new Dialog({
    title: `Review ${count(diff.changes.length, 'change')}`,
    body,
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
  if (button.actions.includes('apply')) {
    try {
      tell('Applied', await api.post<Settled>('apply', { paths, as_shown: diff.token, force: isChecked === true }));
    } catch (error) {
      if (!(error instanceof ApiError && error.reason === 'changed')) {
        throw error;
      }
      await review(api, paths, CHANGED);
    }
  } else if (button.actions.includes('discard') && diff.changes.length) {
    const shown = diff.changes.length > MOST_PATHS ? paths : diff.changes.map(change => change.path);
    tell('Discarded', await api.post<Settled>('discard', { paths: shown }));
  }
}

function tell(verb: string, { done, left, saved }: Settled): void {
  const message = `${verb} ${count(done.length, 'change')}${left.length ? `, and left ${left.length}` : ''}.`;
  const lines = [
    ...left.slice(0, 20).map(change => `${change.path}: ${change.held}`),
    ...(saved ? [`What was overwritten or deleted is kept for 30 days in ${saved}`] : []),
  ];
  const body = <div className="sk-Lines">{plain(lines.map(line => plain(line)).join('\n'), '\n')}</div>;
  const details = () => void new Dialog({ title: message, body, buttons: [Dialog.okButton()] }).launch();
  Notification.emit(message, left.length ? 'warning' : 'success', {
    autoClose: 8000,
    actions: lines.length ? [{ label: 'Details', displayType: 'link', callback: details }] : [],
  });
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

function Shown({ diff, problem }: { diff: Diff; problem: string }) {
  return (
    <div className="sk-Review-body">
      <Problem text={problem} />
      <div className="sk-Scroller" tabIndex={0} role="group" aria-label="Changed files">
        <List empty="Nothing waits for review.">
          {diff.changes.slice(0, MOST_PATHS).map(change => (
            <Row
              key={change.path}
              name={change.path}
              detail={change.held ?? ''}
              aside={<ChangeTags change={change} />}
            />
          ))}
          {diff.changes.length > MOST_PATHS && <Row name={`And ${diff.changes.length - MOST_PATHS} more`} />}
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

/** Runs of lines of one kind. A hunk's length tells its lines from headers, which a file's own text may look like. */
function blocks(patch: string): { kind: string; lines: string[] }[] {
  const found: { kind: string; lines: string[] }[] = [];
  let [before, after] = [0, 0];
  for (const line of patch ? patch.split('\n') : []) {
    let kind = 'file';
    if (before > 0 || after > 0) {
      kind = line.startsWith('+') ? 'added' : line.startsWith('-') ? 'deleted' : 'same';
      before -= Number(kind !== 'added');
      after -= Number(kind !== 'deleted');
    } else {
      const hunk = /^@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@$/.exec(line);
      if (hunk) {
        [kind, before, after] = ['hunk', Number(hunk[1] ?? 1), Number(hunk[2] ?? 1)];
      }
    }
    if (found.at(-1)?.kind !== kind) {
      found.push({ kind, lines: [] });
    }
    found.at(-1)!.lines.push(line);
  }
  return found;
}
