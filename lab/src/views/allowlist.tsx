import { closeIcon, lockIcon, undoIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { changeRules, describeRule } from '../questions';
import { words } from '../text';
import type { NetStatus, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useModel } from '../ui/hooks';
import { Action, Entry, List, Note, Row, Section, Tag } from '../ui/parts';

export function Allowlist({ sandbox }: { sandbox: Status }) {
  const network = useModel().networks.get(sandbox.id);
  return (
    <Section title="Allowed hosts" startsOpen>
      {network?.locked ? (
        <Note>The network is locked. To get network access again, shut the kernel down and start another.</Note>
      ) : (
        network && <Rules sandbox={sandbox} network={network} />
      )}
    </Section>
  );
}

function Rules({ sandbox, network }: { sandbox: Status; network: NetStatus }) {
  const { id } = sandbox;
  const model = useModel();
  const sources: [string, string[]][] = [
    ['settings', network.allowed],
    ['this folder', network.granted_for_folder],
    ['this sandbox', network.granted],
    ['a secret', network.for_secrets],
    ['once', network.granted_once],
  ];
  const allowed = new Map<string, string>();
  for (const [source, rules] of sources) {
    rules.filter(rule => !allowed.has(rule) && !network.revoked.includes(rule)).forEach(r => allowed.set(r, source));
  }
  const lock = async () => {
    const body = 'Its connections close, and it reaches no host for as long as it lasts. Nobody can undo that.';
    if (await confirm({ title: `Lock the network of “${model.labelOf(sandbox)}”?`, body, verb: 'Lock' })) {
      await changeRules(model, id, 'lock');
    }
  };
  return (
    <>
      {allowed.size === 0 && <Note>No host is allowed.</Note>}
      <List>
        {[...allowed].map(([rule, source]) => (
          <Row key={rule} name={describeRule(rule)} detail={network.presets[rule]?.join(', ')} aside={source}>
            <Action
              label={`Revoke ${rule}`}
              icon={closeIcon}
              run={() => changeRules(model, id, 'deny', { rules: [rule] })}
            />
          </Row>
        ))}
        {network.revoked.map(rule => (
          <Row key={`revoked ${rule}`} name={<s>{describeRule(rule)}</s>} aside={<Tag>denied</Tag>}>
            <Action
              label={`Allow ${rule} after all`}
              icon={undoIcon}
              run={() => changeRules(model, id, 'allow', { rules: [rule] })}
            />
          </Row>
        ))}
        {network.denied.map(rule => (
          <Row key={`denied ${rule}`} name={<s>{describeRule(rule)}</s>} aside={<Tag>denied in settings</Tag>} />
        ))}
      </List>
      <Entry
        label="Host to allow"
        placeholder="example.org or @npm"
        verb="Allow"
        options={{ always: 'Always in this folder' }}
        submit={(text, { always }) =>
          changeRules(model, id, 'allow', {
            rules: words(text),
            scope: always ? 'folder' : 'sandbox',
          })
        }
      />
      <div className="sk-Buttons">
        <Action label="Lock the network" icon={lockIcon} run={lock}>
          Lock the network…
        </Action>
      </div>
    </>
  );
}
