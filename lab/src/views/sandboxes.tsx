/** The section that lists all the user's sandboxes, however they were created. */

import { closeIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { backUp, confirmLosses, lossesOfEnding } from '../losses';
import { questionsOf } from '../questions';
import type { Status } from '../types';
import { useModel } from '../ui/hooks';
import { Action, List, Row, Section, Tag } from '../ui/parts';

export function Sandboxes({ shown, select }: { shown?: Status; select: (id: string) => void }) {
  const model = useModel();
  const end = async (sandbox: Status) => {
    const title = `End the sandbox of “${model.labelOf(sandbox)}”?`;
    const answer = await confirmLosses(model, sandbox.id, { title, verb: 'End', describe: lossesOfEnding });
    if (answer?.wantsBackup) {
      await backUp(model, sandbox, 'end');
    }
    if (answer) {
      // Shut the session down if there is one. Jupyter would treat a lost sandbox as a crash, and start another.
      const session = model.sessionOf(sandbox);
      await (session ? model.services.sessions.shutdown(session.id) : model.api.of(sandbox.id).delete());
      model.readList();
    }
  };
  return (
    <Section title="All sandboxes" count={model.sandboxes.length} startsOpen>
      <List empty="No sandbox is running.">
        {model.sandboxes.map(sandbox => {
          const label = model.labelOf(sandbox);
          const waiting = questionsOf(sandbox.id, model.networks.get(sandbox.id)).length;
          const facts = [sandbox.title, sandbox.agent && `by ${sandbox.agent}`, sandbox.profile, sandbox.engine];
          return (
            <Row
              key={sandbox.id}
              isCurrent={sandbox.id === shown?.id}
              name={
                <Action label={`Show ${label}`} look="link" run={() => select(sandbox.id)}>
                  {label}
                </Action>
              }
              detail={facts.filter(Boolean).join(' · ')}
              aside={
                <>
                  {waiting > 0 && <Tag tone="warn">{`${waiting} waiting`}</Tag>}
                  {sandbox.state !== 'running' && <Tag>{sandbox.state}</Tag>}
                </>
              }
            >
              <Action label={`End ${label}`} icon={closeIcon} run={() => end(sandbox)} />
            </Row>
          );
        })}
      </List>
    </Section>
  );
}
