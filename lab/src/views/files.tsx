/** The files as the sandbox sees them. */

import { downloadIcon, fileIcon, fileUploadIcon, folderIcon, HTMLSelect, linkIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { hasReason } from '../api';
import type { Model } from '../model';
import { count, cut, baseName, messageOf, formatTime, plain, size } from '../text';
import type { Entry, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, List, Note, Problem, Row, Section } from '../ui/parts';

const MAX_ROWS = 500;
const TOPS = [
  { value: '.', label: 'Workspace' },
  { value: '~', label: 'Home' },
  { value: '/', label: 'Everything' },
];

export function Files({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Files">
      <Browser sandbox={sandbox} />
    </Section>
  );
}

/** Asks before a file is replaced, and again if that file changes before the answer. */
async function mayWrite(model: Model, sandbox: Status, path: string): Promise<boolean> {
  let shown = '';
  for (;;) {
    const entry = await entryAt(model, sandbox, path);
    if (!entry || JSON.stringify(entry) === shown) {
      return true;
    }
    const body = (
      <>
        <Problem text={shown && 'Nothing was replaced, because the file changed while you were reading.'} />
        <p>
          {plain(/^[~/]/.test(path) ? path : `${sandbox.cwd}/${path}`)} has {size(entry.size)}, and was last changed at{' '}
          {formatTime(entry.modified)}.
        </p>
        <p>The upload overwrites it, and there is no backup.</p>
      </>
    );
    const title = `Replace “${plain(baseName(path))}” in the sandbox of “${model.labelOf(sandbox)}”?`;
    if (!(await confirm({ title, body, verb: 'Replace' }))) {
      return false;
    }
    shown = JSON.stringify(entry);
  }
}

/** Returns the entry at a path, if any. For a folder it is the first child, and the upload is refused later. */
async function entryAt(model: Model, sandbox: Status, path: string): Promise<Entry | undefined> {
  try {
    return (await model.api.of(sandbox.id).get<{ entries: Entry[] }>('ls', { path, limit: 1 })).entries[0];
  } catch (error) {
    if (hasReason(error, 'no_such_file')) {
      return undefined;
    }
    throw error;
  }
}

function Browser({ sandbox }: { sandbox: Status }) {
  const model = useModel();
  const api = model.api.of(sandbox.id);
  const [trail, setTrail] = React.useState(['.']);
  const [progress, setProgress] = React.useState('');
  const [failure, setFailure] = React.useState('');
  const picker = React.useRef<HTMLInputElement>(null);
  const folder = trail.at(-1)!;
  const { data, problem, reload } = useLoaded(
    sandbox.id,
    () => api.get<{ entries: Entry[]; truncated: boolean }>('ls', { path: folder, limit: MAX_ROWS, passive: true }),
    { after: ['executed', 'command-run', 'job-ended', 'file-written', 'reset', 'restored', 'reviewed'], key: folder },
  );

  const upload = async (files: File[]) => {
    const failures = [];
    setFailure('');
    for (const [index, file] of files.entries()) {
      const path = folder === '.' ? file.name : `${folder.replace(/\/$/, '')}/${file.name}`;
      try {
        if (await mayWrite(model, sandbox, path)) {
          setProgress(`Uploading ${plain(file.name)} (${index + 1} of ${count(files.length, 'file')})…`);
          await api.upload(path, file);
        }
      } catch (error) {
        failures.push(`${plain(file.name)} was not uploaded. ${messageOf(error)}`);
      }
    }
    setFailure(failures.join('\n'));
    setProgress('');
    reload();
  };
  const onDrop = (event: React.DragEvent) => {
    event.preventDefault();
    if ([...event.dataTransfer.items].some(item => item.webkitGetAsEntry()?.isDirectory)) {
      setFailure('Only files can be dropped here. For a folder, run `jupyter sandbox upload`.');
    } else {
      void upload([...event.dataTransfer.files]);
    }
  };
  const download = ({ path }: Entry) =>
    Object.assign(document.createElement('a'), { href: api.downloadUrl(path), download: '' }).click();

  const entries = data?.entries.toSorted((a, b) => Number(b.kind === 'folder') - Number(a.kind === 'folder'));
  return (
    <div onDragOver={event => event.dataTransfer.types.includes('Files') && event.preventDefault()} onDrop={onDrop}>
      <div className="sk-Bar">
        <HTMLSelect aria-label="Place" options={TOPS} value={trail[0]} onChange={e => setTrail([e.target.value])} />
        <Action
          label="Upload files here"
          icon={fileUploadIcon}
          isDisabled={!!progress}
          run={() => picker.current?.click()}
        >
          Upload
        </Action>
        <input
          ref={picker}
          type="file"
          multiple
          hidden
          onChange={({ target }) => {
            void upload([...target.files!]);
            target.value = '';
          }}
        />
      </div>
      {trail.length > 1 && (
        <nav className="sk-Trail" aria-label="Folders above">
          {trail.slice(0, -1).map((path, depth) => {
            const name = depth ? plain(baseName(path)) : TOPS.find(top => top.value === path)!.label;
            return (
              <Action
                key={depth}
                label={`Go up to ${name}`}
                look="link"
                run={() => setTrail(trail.slice(0, depth + 1))}
              >
                {cut(name, 24)}
              </Action>
            );
          })}
          <span>{plain(baseName(folder))}</span>
        </nav>
      )}
      <div role="status">{progress && <Note>{progress}</Note>}</div>
      <Problem text={failure || problem} />
      <div className="sk-Scroller">
        <List empty={entries && 'This folder is empty.'}>
          {entries?.map(entry => {
            const name = plain(baseName(entry.path));
            return entry.kind === 'file' || entry.kind === 'other' ? (
              <Row key={entry.path} icon={fileIcon} name={name} aside={entry.kind === 'file' && size(entry.size)}>
                {entry.kind === 'file' && (
                  <Action label={`Download ${name}`} icon={downloadIcon} run={() => download(entry)} />
                )}
              </Row>
            ) : (
              <Row
                key={entry.path}
                icon={entry.kind === 'link' ? linkIcon : folderIcon}
                detail={entry.target ? `to ${entry.target}` : undefined}
                name={
                  <Action label={`Open ${name}`} look="link" run={() => setTrail([...trail, entry.path])}>
                    {name}
                  </Action>
                }
              />
            );
          })}
        </List>
      </div>
      {data?.truncated && <Note>Only {MAX_ROWS} entries are shown.</Note>}
    </div>
  );
}
