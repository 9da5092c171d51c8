/** Restoring a snapshot. The workspace is restored only after the user has seen which files change. */

import { Dialog } from '@jupyterlab/apputils';
import * as React from 'react';

import { hasReason } from '../api';
import type { OpenDocument } from '../documents';
import { backUp, confirmLosses, lossesOfRestore } from '../losses';
import type { Model } from '../model';
import { count, plain } from '../text';
import type { Restored, RestorePreview, Snapshot, Status } from '../types';
import { announce, scrollingBody } from '../ui/dialogs';
import { List, Problem, Row, Tag } from '../ui/parts';

const EFFECTS = ['deleted', 'overwritten', 'added'] as const;
const TONES = { deleted: 'bad', overwritten: 'warn', added: 'good' } as const;
const CHANGED = 'Nothing was restored, because the files changed while you were reading. This is the list now.';

export async function restore(model: Model, sandbox: Status, snapshot: Snapshot): Promise<void> {
  const what = `“${plain(snapshot.name)}” in “${model.labelOf(sandbox)}”`;
  const answer = await confirmLosses(model, sandbox.id, {
    title: `Restore ${what}?`,
    verb: 'Restore',
    describe: (_, current) => lossesOfRestore(model, current, snapshot),
    checkbox: snapshot.workspace ? "Put the workspace's files back too. You see a list of them first." : undefined,
  });
  if (!answer) {
    return;
  }
  let needsBackup = answer.wantsBackup;
  const call = (body: object) => model.api.of(sandbox.id).post<Restored>(`snapshots/${snapshot.id}/restore`, body);
  const carryOut = async (body: object) => {
    if (needsBackup) {
      await backUp(model, sandbox, 'restore');
      needsBackup = false;
    }
    return call(body).finally(() => model.refresh());
  };
  if (!answer.isChecked) {
    await carryOut({});
    return;
  }

  for (let problem = ''; ; problem = CHANGED) {
    const { preview, left } = await call({ workspace: true, dry_run: true });
    const open = await model.documents.below(model.panelApi, preview!.folder);
    const affected = new Map([...open].filter(([path]) => effectOn(preview!, path)));
    const listing = <Listing {...{ sandbox, left, problem }} preview={preview!} open={affected} />;
    if (!(await confirmFiles(`Restore the files of ${what}?`, listing))) {
      return;
    }
    // Save first, so that the backup includes unsaved edits.
    await Promise.all([...affected.values()].filter(({ model }) => model.dirty).map(document => document.save()));
    try {
      const { saved } = await carryOut({ workspace: true, as_shown: preview!.token });
      const notes = await reload(preview!, affected);
      const backup = saved ? [`The replaced files are kept for 30 days in ${plain(saved)}`] : [];
      announce('success', `Restored “${plain(snapshot.name)}”.`, [...backup, ...notes].join('\n'));
      return;
    } catch (error) {
      if (!hasReason(error, 'changed')) {
        throw error;
      }
    }
  }
}

function effectOn(preview: RestorePreview, path: string): (typeof EFFECTS)[number] | undefined {
  return EFFECTS.find(effect => preview[effect].includes(path));
}

/** Loads the restored version of each open document. Returns a note for each that still shows the newer one. */
async function reload(preview: RestorePreview, open: Map<string, OpenDocument>): Promise<string[]> {
  const notes = [];
  for (const [path, document] of [...open].filter(([, { isDisposed }]) => !isDisposed)) {
    if (effectOn(preview, path) === 'deleted') {
      notes.push(`“${plain(path)}” was deleted, but is still open. Saving it brings it back.`);
    } else if (document.model.dirty) {
      notes.push(`“${plain(path)}” changed during the restore, so it was not reloaded from disk.`);
    } else {
      await document.revert();
    }
  }
  return notes;
}

async function confirmFiles(title: string, listing: React.ReactElement): Promise<boolean> {
  const dialog = new Dialog({
    title,
    body: scrollingBody(listing),
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Restore Files' })],
    defaultButton: 0,
  });
  dialog.addClass('sk-Review');
  dialog.addClass('sk-mod-list');
  return (await dialog.launch()).button.accept;
}

interface ListingProps {
  sandbox: Status;
  preview: RestorePreview;
  left: string[];
  open: Map<string, OpenDocument>;
  problem: string;
}

function Listing({ sandbox, preview, left, open, problem }: ListingProps) {
  const { deleted, overwritten, added } = preview.counts;
  const isACopy = ['review', 'copy'].includes(sandbox.workspace_mode);
  const place = `${isACopy ? "the sandbox's private copy of " : ''}${plain(sandbox.workspace)}`;
  const detailOf = (path: string) =>
    effectOn(preview, path) === 'deleted'
      ? 'It is open here. It is saved first, and stays open.'
      : 'It is open here. It is saved first, and then reloaded as the snapshot has it.';
  return (
    <div className="sk-Review-body">
      <Problem text={problem} />
      <p>
        This deletes {count(deleted, 'file')}, overwrites {overwritten.toLocaleString()} and adds{' '}
        {added.toLocaleString()} in {place}. Each deleted or overwritten file is first copied to a backup folder, which
        is kept for 30 days.
      </p>
      <div className="sk-Scroller" tabIndex={0} role="group" aria-label="Files that change">
        <List empty="The files are already as the snapshot has them.">
          {EFFECTS.flatMap(effect => {
            const tag = <Tag tone={TONES[effect]}>{effect}</Tag>;
            const paths = preview[effect].toSorted((a, b) => Number(open.has(b)) - Number(open.has(a)));
            const more = preview.counts[effect] - paths.length;
            return [
              ...paths.map(path => (
                <Row key={`${effect} ${path}`} name={path} detail={open.has(path) ? detailOf(path) : ''} aside={tag} />
              )),
              more > 0 && <Row key={effect} name={`And ${more.toLocaleString()} more`} aside={tag} />,
            ];
          })}
          {left.map(path => (
            <Row key={`left ${path}`} name={path} aside={<Tag>left as it is</Tag>} />
          ))}
        </List>
      </div>
    </div>
  );
}
