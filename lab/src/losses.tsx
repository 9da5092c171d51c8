/** Describing what an action on a sandbox loses and keeps, and asking the user to confirm it. */

import * as React from 'react';

import { ApiError } from './api';
import { isKeptForFolder, layerVolumeOf } from './layer';
import type { Model } from './model';
import { count, plain } from './text';
import type { Snapshot, Status } from './types';
import { announce, confirm } from './ui/dialogs';
import { Problem } from './ui/parts';
import { Words } from './ui/words';

export interface Losses {
  lost: string[];
  kept: string[];
  /** True if the action loses files that a snapshot would save. */
  losesFiles: boolean;
}

const LAYER = 'Its installed packages, and the files in its home folder (`~`)';
const CHANGED = 'Nothing was done, because the sandbox changed while you were reading. This is what would happen now.';

export function lossesOfEnding(model: Model, sandbox: Status): Losses {
  const lost: string[] = [];
  const kept: string[] = [];
  if (sandbox.workspace_kept) {
    kept.push(workspaceFiles(sandbox));
  } else if (sandbox.workspace_mode === 'copy') {
    lost.push('Every file that its code wrote or changed in the workspace, which is a private copy of your folder');
    kept.push('Your own folder, as it is');
  } else {
    lost.push('Every file in its workspace');
  }
  (sandbox.kept ? kept : lost).push(LAYER);
  lost.push(...running(sandbox), ...children(model, sandbox));
  return { lost, kept, losesFiles: !sandbox.kept || !sandbox.workspace_kept };
}

export function lossesOfReset(model: Model, sandbox: Status): Losses {
  const then = sandbox.snapshot ? 'It gets those of the snapshot that it was created from, if any.' : '';
  return lossesOfNewLayer(model, sandbox, then, workspaceFiles(sandbox));
}

export function lossesOfRestore(model: Model, sandbox: Status, snapshot: Snapshot): Losses {
  const then = `It gets those of the snapshot${snapshot.variables ? ', and its variables' : ''}.`;
  const unless = snapshot.workspace ? ', unless you tick the box below' : '';
  return lossesOfNewLayer(model, sandbox, then, workspaceFiles(sandbox) + unless);
}

/** Describes a restart with changed mounts. Unlike an ordinary restart, it replaces the box. */
export function lossesOfRemount(_: Model, sandbox: Status): Losses {
  return { lost: running(sandbox), kept: [LAYER, workspaceFiles(sandbox)], losesFiles: false };
}

function lossesOfNewLayer(model: Model, sandbox: Status, then: string, files: string): Losses {
  const lost = [];
  const kept = [files];
  const others = sharers(model, sandbox).map(other => `“${model.labelOf(other)}”`);
  if (others.length) {
    lost.push(`Its use of the shared packages and home folder. ${then} What it installs from now on ends with it.`);
    kept.push(`The shared packages and home folder themselves, which are in use by ${others.join(', ')}`);
  } else {
    lost.push(`${LAYER}. ${whoElseLoses(sandbox)} ${then}`);
  }
  lost.push(...running(sandbox), ...children(model, sandbox));
  return { lost, kept, losesFiles: true };
}

function whoElseLoses(sandbox: Status): string {
  const volume = layerVolumeOf(sandbox);
  if (volume && !isKeptForFolder(volume)) {
    return `They are all that the volume “${plain(volume.source)}” holds.`;
  }
  return sandbox.kept ? "The folder's other notebooks lose them too." : '';
}

function running(sandbox: Status): string[] {
  return [
    sandbox.kernel_id ? "The kernel's variables, and any cell that is running" : 'Its variables and running commands',
    'Its background jobs and terminals',
    'The files in its `/tmp`',
  ];
}

function children(model: Model, sandbox: Status): string[] {
  const names = model.sandboxes.filter(({ parent }) => parent === sandbox.name).map(child => model.labelOf(child));
  return names.length ? [`${count(names.length, 'child', 'children')} that it spawned: ${names.join(', ')}`] : [];
}

function workspaceFiles(sandbox: Status): string {
  return sandbox.workspace_mode === 'review'
    ? 'The files in your folder, and the changes that wait for review'
    : 'The files in its workspace';
}

/** Returns the other sandboxes that share this one's packages and home folder. */
function sharers(model: Model, sandbox: Status): Status[] {
  const name = layerVolumeOf(sandbox)?.source;
  return name ? model.sandboxes.filter(other => other.id !== sandbox.id && layerVolumeOf(other)?.source === name) : [];
}

export function LossList({ sandbox, losses: { lost, kept } }: { sandbox: Status; losses: Losses }) {
  const list = (heading: string, lines: string[]) =>
    lines.length > 0 && (
      <div role="group" aria-label={heading}>
        <h4>{heading}</h4>
        <ul>
          {lines.map(line => (
            <li key={line}>
              <Words text={line} />
            </li>
          ))}
        </ul>
      </div>
    );
  return (
    <>
      {sandbox.workspace_mode !== 'none' && <p>Folder: {plain(sandbox.workspace)}</p>}
      {list('Lost', lost)}
      {list('Kept', kept)}
    </>
  );
}

interface Question {
  title: string;
  verb: string;
  describe: (model: Model, sandbox: Status) => Losses;
  checkbox?: string;
}

interface Answer {
  isChecked: boolean;
  wantsBackup: boolean;
}

/** Asks for confirmation, and asks again if the losses changed meanwhile. Returns null if declined. */
export async function confirmLosses(model: Model, id: string, question: Question): Promise<Answer | null> {
  const { title, verb, describe, checkbox } = question;
  let shown = '';
  let answer: Answer | null = null;
  for (;;) {
    await model.loadList();
    const sandbox = model.find(id);
    if (!sandbox) {
      throw new ApiError({ message: 'That sandbox has ended already.', hint: 'Nothing was done.' });
    }
    const losses = describe(model, sandbox);
    if (JSON.stringify(losses) === shown) {
      return answer;
    }
    const pressed = await confirm({
      title,
      verb,
      checkbox,
      alternative: losses.losesFiles ? `Save a Snapshot and ${verb}` : undefined,
      body: (
        <>
          <Problem text={shown && CHANGED} />
          <LossList sandbox={sandbox} losses={losses} />
          <p>
            {losses.losesFiles
              ? 'There is no backup unless you save a snapshot. That holds the lost packages and files, but no variables and nothing from /tmp.'
              : 'There is no backup of what is lost.'}
          </p>
        </>
      ),
    });
    if (!pressed) {
      return null;
    }
    shown = JSON.stringify(losses);
    answer = { isChecked: pressed.isChecked, wantsBackup: pressed.isAlternative };
  }
}

/** Saves a snapshot named after the action that is to follow, and says where to find it. */
export async function backUp(model: Model, sandbox: Status, action: 'end' | 'reset' | 'restore'): Promise<void> {
  const name = `before-${action}-${new Date().toISOString().slice(0, 19).replaceAll(':', '')}`;
  const workspace = action === 'end' && !sandbox.workspace_kept;
  await model.api.of(sandbox.id).post('snapshots', { name, workspace });
  const where =
    action === 'end' && sandbox.workspace_mode === 'none'
      ? `To open it, run \`jupyter sandbox create --snapshot ${name}\`.`
      : "It is in the panel's Snapshots section, for this folder.";
  announce('success', `Saved the snapshot “${name}”.`, where);
}
