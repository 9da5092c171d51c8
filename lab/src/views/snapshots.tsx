import { deleteIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { count, moment, plain, size } from '../text';
import type { Snapshot, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Entry, List, Problem, Row, Section } from '../ui/parts';

export function Snapshots({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Snapshots">
      <Saved id={sandbox.id} />
    </Section>
  );
}

function Saved({ id }: { id: string }) {
  const model = useModel();
  const load = () => model.api.get<{ snapshots: Snapshot[] }>('snapshots', { of: id });
  // A cell may have deleted one.
  const { data, problem, reload } = useLoaded(id, load, { after: ['snapshot-saved', 'restored', 'executed'] });
  const restore = async (snapshot: Snapshot) => {
    const answer = await confirm({
      title: `Restore “${plain(snapshot.name)}”?`,
      body: "All that runs in the sandbox ends, and its packages, home folder and variables become the snapshot's.",
      verb: 'Restore',
      checkbox: snapshot.workspace ? "Put the workspace's files back too" : undefined,
    });
    if (answer) {
      await model.api.of(id).post(`snapshots/${snapshot.id}/restore`, { workspace: answer.isChecked });
      model.refresh();
    }
  };
  const remove = async (snapshot: Snapshot) => {
    if (await confirm({ title: `Delete “${plain(snapshot.name)}”?`, body: 'It cannot be got back.', verb: 'Delete' })) {
      await model.api.delete(`snapshots/${snapshot.id}`).finally(reload);
    }
  };
  return (
    <>
      <Problem text={problem} />
      <div className="sk-Scroller">
        <List empty={data && 'A snapshot keeps what is installed, to go back to later.'}>
          {data?.snapshots
            .toSorted((a, b) => b.created - a.created)
            .map(snapshot => (
              <Row key={snapshot.id} name={snapshot.name} detail={describe(snapshot)}>
                <Action label={`Restore ${snapshot.name}`} run={() => restore(snapshot)}>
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

function describe({ created, size: bytes, variables, unsaved, workspace }: Snapshot): string {
  const lost = Object.keys(unsaved);
  const parts = [
    moment(created),
    size(bytes),
    variables && count(variables.length, 'variable').replace(' ', '\u00a0'),
    workspace && 'files',
    lost.length && `without ${lost.join(', ')}`,
  ];
  return parts.filter(Boolean).join(' · ');
}
