/** The section that lists the host folders that are shared now, and from the next start. */

import { closeIcon, folderIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { isKeptForFolder } from '../layer';
import { confirmLosses, lossesOfRemount } from '../losses';
import { baseName } from '../text';
import type { Mounted, Status } from '../types';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Entry, List, Note, Problem, Row, Section } from '../ui/parts';

const MODES: Record<string, string> = {
  rw: 'writable',
  ro: 'read-only',
  review: 'in review',
  copy: 'a copy',
  none: 'empty',
};

export function Folders({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Shared folders">
      <FolderList sandbox={sandbox} />
    </Section>
  );
}

function FolderList({ sandbox }: { sandbox: Status }) {
  const model = useModel();
  const hasFolder = sandbox.workspace_mode !== 'none' && sandbox.cwd.startsWith(sandbox.workspace);
  const mountsOf = async (folder: string) => {
    // This POST only reads, so it must not count as activity.
    const { mounts } = await model.api.post<{ mounts: Mounted[] }>('mount', { folder }, { no_track_activity: 1 });
    return mounts.map(mount => ({ ...mount, folder }));
  };
  const folders = hasFolder ? [...new Set([sandbox.workspace, sandbox.cwd])] : [];
  const load = async () => (await Promise.all(folders.map(mountsOf))).flat();
  const { data: remembered, problem, reload } = useLoaded(sandbox.id, load, { after: [] });
  const [removed, setRemoved] = React.useState<Mounted[]>([]);
  const among = (mounts: Mounted[] | undefined, { source, target, mode }: Mounted) =>
    mounts?.some(other => other.source === source && other.target === target && other.mode === mode);
  const leaving = sandbox.mounts.filter(mount => among(removed, mount) && !among(remembered, mount));
  const arriving = remembered?.filter(mount => !among(sandbox.mounts, mount)) ?? [];
  const hasChanges = arriving.length + leaving.length > 0;
  const row = (mount: Mounted, state?: string, action?: React.ReactNode) => (
    <Row
      key={JSON.stringify(mount)}
      icon={folderIcon}
      name={baseName(mount.source)}
      detail={state ?? (mount.source === mount.target ? mount.source : `${mount.source} at ${mount.target}`)}
      aside={MODES[mount.mode]}
    >
      {action}
    </Row>
  );
  const restart = async () => {
    const title = `Restart the kernel of “${model.labelOf(sandbox)}”?`;
    if (await confirmLosses(model, sandbox.id, { title, verb: 'Restart', describe: lossesOfRemount })) {
      await model.contextOf(sandbox.kernel_id)?.restartKernel();
    }
  };
  return (
    <>
      <List>
        {hasFolder ? (
          row({ source: sandbox.workspace, target: sandbox.workspace, mode: sandbox.workspace_mode })
        ) : (
          <Row icon={folderIcon} name="Its own workspace" detail={sandbox.cwd} />
        )}
        {sandbox.mounts
          .filter(mount => !among(remembered, mount))
          .map(mount => row(mount, among(leaving, mount) ? 'Until the next start' : undefined))}
        {remembered?.map(mount =>
          row(
            mount,
            among(arriving, mount) ? 'From the next start' : undefined,
            <Action
              label={`Stop sharing ${mount.source}`}
              icon={closeIcon}
              run={async () => {
                await model.api.post('mount', { folder: mount.folder, source: mount.source, remove: true });
                setRemoved([...removed, mount]);
                reload();
              }}
            />,
          ),
        )}
        {sandbox.volumes.map(volume =>
          isKeptForFolder(volume) ? (
            <Row key={volume.target} icon={folderIcon} name="Packages and home folder" detail="Kept for this folder" />
          ) : (
            row(volume, `A volume at ${volume.target}`)
          ),
        )}
      </List>
      <Problem text={problem} />
      {hasChanges && (
        <Note>
          The next restart applies this. It also ends the background jobs and terminals, and empties <code>/tmp</code>.
        </Note>
      )}
      {hasChanges && model.contextOf(sandbox.kernel_id) && (
        <div className="sk-Buttons">
          <Action label="Restart the kernel" look="accent" run={restart}>
            Restart the kernel…
          </Action>
        </div>
      )}
      {hasFolder && remembered && (
        <>
          <Entry
            label="Folder to share"
            placeholder="A path from Jupyter's root"
            verb="Share"
            options={{ writable: 'Writable' }}
            submit={(source, { writable }) =>
              model.api.post('mount', { folder: sandbox.workspace, source, mode: writable ? 'rw' : 'ro' }).then(reload)
            }
          />
          <Note>
            For one outside that root, run <code>jupyter sandbox mount</code>.
          </Note>
        </>
      )}
    </>
  );
}
