import { deleteIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { ApiError } from '../api';
import { count, formatTime, plain, size } from '../text';
import type { Snapshot, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Entry, List, Problem, Row, Section } from '../ui/parts';
import { restore } from './restore';

export function Snapshots({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Snapshots">
      <SnapshotList sandbox={sandbox} />
    </Section>
  );
}

function SnapshotList({ sandbox }: { sandbox: Status }) {
  const { id } = sandbox;
  const model = useModel();
  const load = () => model.api.get<{ snapshots: Snapshot[] }>('snapshots', { of: id });
  // Reload after each cell, because a cell can delete a snapshot.
  const { data, problem, reload } = useLoaded(id, load, { after: ['snapshot-saved', 'restored', 'executed'] });
  const remove = async (snapshot: Snapshot) => {
    const title = `Delete the snapshot “${plain(snapshot.name)}” of “${model.labelOf(sandbox)}”?`;
    const body = (
      <>
        {sandbox.workspace_mode !== 'none' && <p>Folder: {plain(sandbox.workspace)}</p>}
        <p>Saved: {plain(describe(snapshot))}</p>
        <p>
          No notebook can restore it afterwards, and there is no backup. The sandbox's present files and packages stay.
        </p>
      </>
    );
    const { snapshots } = await load();
    if (snapshots.some(other => other.id === snapshot.id && other.used_by.length)) {
      throw new ApiError({
        message: `A running sandbox is based on “${snapshot.name}”.`,
        hint: 'End that sandbox or restore another snapshot in it first.',
      });
    }
    if (await confirm({ title, body, verb: 'Delete' })) {
      await model.api.delete(`snapshots/${snapshot.id}`).finally(reload);
    }
  };
  return (
    <>
      <Problem text={problem} />
      <div className="sk-Scroller">
        <List empty={data && 'A snapshot saves the installed packages, so that you can restore them later.'}>
          {data?.snapshots
            .toSorted((a, b) => b.created - a.created)
            .map(snapshot => (
              <Row key={snapshot.id} name={snapshot.name} detail={describe(snapshot)}>
                <Action label={`Restore ${snapshot.name}`} run={() => restore(model, sandbox, snapshot)}>
                  Restore
                </Action>
                <Action label={`Delete ${snapshot.name}`} icon={deleteIcon} run={() => remove(snapshot)} />
              </Row>
            ))}
        </List>
      </div>
      <Entry
        label="Snapshot's name"
        placeholder="A name"
        verb="Save"
        options={{ variables: 'With variables', workspace: 'With files' }}
        submit={(name, chosen) =>
          model.api
            .of(id)
            .post('snapshots', { name, ...chosen })
            .then(reload)
        }
      />
    </>
  );
}

function describe({ created, size: bytes, variables, unsaved, workspace, used_by }: Snapshot): string {
  const lost = Object.keys(unsaved);
  const parts = [
    formatTime(created),
    size(bytes),
    variables && count(variables.length, 'variable').replace(' ', '\u00a0'),
    workspace && 'files',
    used_by.length && 'in use',
    lost.length && `without ${lost.join(', ')}`,
  ];
  return parts.filter(Boolean).join(' · ');
}
