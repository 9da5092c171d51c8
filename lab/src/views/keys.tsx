/** The keys in the folder's .env files, and what the code may do with each. No reply holds a key's value. */

import * as React from 'react';

import { changeRules } from '../questions';
import { plain, words } from '../text';
import type { Key, Secrets, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Entry, List, Note, Problem, Row, Section, Tag } from '../ui/parts';
import { Words } from '../ui/words';

const TAGS = {
  masked: <Tag>hidden</Tag>,
  known: <Tag tone="good">well-known</Tag>,
  bound: <Tag tone="good">bound</Tag>,
  revealed: <Tag tone="warn">revealed</Tag>,
};

type Choose = (verb: 'bind' | 'reveal' | 'forget', body: object) => Promise<void>;

export function Keys({ sandbox }: { sandbox: Status }) {
  return (
    <Section title="Keys">
      <KeyList sandbox={sandbox} />
    </Section>
  );
}

function KeyList({ sandbox }: { sandbox: Status }) {
  const model = useModel();
  const api = model.api.of(sandbox.id);
  const { data, problem, reload } = useLoaded(sandbox.id, () => api.get<Secrets>('secrets'), {
    after: ['executed', 'rules-changed', 'reset', 'restored'],
  });
  const [notes, setNotes] = React.useState<string[]>([]);
  const choose: Choose = async (verb, body) => {
    setNotes((await api.post<Secrets>(`secrets/${verb}`, body).finally(reload)).notes);
    model.readNetwork(sandbox.id);
  };
  // A choice applies to a key's name, which may be in several files.
  const byName = new Map<string, Key[]>();
  for (const key of data?.keys ?? []) {
    byName.set(key.name, [...(byName.get(key.name) ?? []), key]);
  }
  return (
    <>
      <Problem text={problem} />
      <List empty={data && 'No .env file in the workspace has a key. The code would see only a placeholder for one.'}>
        {[...byName].map(([name, keys]) => (
          <KeyRow key={name} sandbox={sandbox} keys={keys} choose={choose} reload={reload} />
        ))}
      </List>
      <div role="status">
        {notes.map(note => (
          <Note key={note}>
            <Words text={plain(note)} />
          </Note>
        ))}
      </div>
      {!!data?.hidden.length && <Note>Also hidden from the code: {plain(data.hidden.join(', '))}</Note>}
    </>
  );
}

interface KeyRowProps {
  sandbox: Status;
  /** The keys with one name, one for each file that has it. */
  keys: Key[];
  choose: Choose;
  reload: () => void;
}

function KeyRow({ sandbox, keys, choose, reload }: KeyRowProps) {
  const model = useModel();
  const [isBinding, setBinding] = React.useState(false);
  const key = keys[0]!;
  const { name, state, blocked } = key;
  const shown = plain(name);
  const files = plain(keys.map(({ file }) => file).join(', '));
  const reveal = async () => {
    const body = (
      <>
        <p>Folder: {plain(sandbox.workspace)}</p>
        <p>
          The code of every notebook in this folder can then read the key in {files}, print it, save it, and send it to
          any allowed host. Hiding it again does not take back what was read.
        </p>
        {key.can_bind && (
          <p>For a web API, bind the key to its host instead. The code can then use it but not read it.</p>
        )}
      </>
    );
    if (await confirm({ title: `Reveal ${shown} to “${model.labelOf(sandbox)}”?`, body, verb: 'Reveal' })) {
      await choose('reveal', { name });
    }
  };
  return (
    <Row
      name={<strong>{shown}</strong>}
      detail={`In ${files}`}
      aside={TAGS[state]}
      below={
        <>
          <div className="sk-Row-more">{describe(key)}</div>
          <div className="sk-Buttons">
            {blocked.length > 0 && (
              <Action
                label={`Allow ${plain(blocked.join(', '))} for this folder`}
                look="accent"
                run={() => changeRules(model, sandbox.id, 'allow', { rules: blocked, scope: 'folder' }).then(reload)}
              >
                Allow
              </Action>
            )}
            {key.can_bind && state !== 'revealed' && (
              <Action label={`Bind ${shown} to hosts`} isExpanded={isBinding} run={() => setBinding(!isBinding)}>
                Bind…
              </Action>
            )}
            {state !== 'revealed' && (
              <Action label={`Reveal ${shown}`} run={reveal}>
                Reveal…
              </Action>
            )}
            {state === 'bound' && (
              <Action label={`Unbind ${shown}`} run={() => choose('forget', { name })}>
                Unbind
              </Action>
            )}
            {state === 'revealed' && (
              <Action label={`Hide ${shown} again`} run={() => choose('forget', { name })}>
                Hide again
              </Action>
            )}
          </div>
          {isBinding && state !== 'revealed' && (
            <Entry
              label={`Hosts for ${shown}`}
              placeholder="api.example.org"
              verb="Bind"
              takesFocus
              options={{ query: 'In URLs too', body: 'In bodies too' }}
              submit={(text, chosen) =>
                choose('bind', { name, hosts: words(text), ...chosen }).then(() => setBinding(false))
              }
            />
          )}
        </>
      }
    />
  );
}

function describe({ state, hosts, blocked }: Key): string {
  if (state === 'revealed') {
    return 'The code can read it.';
  }
  if (state === 'masked') {
    return 'The code sees a placeholder, and the real key is sent nowhere.';
  }
  const waiting = blocked.length ? ` Not allowed yet: ${blocked.join(', ')}.` : '';
  return plain(`Put into requests to ${hosts.join(', ')}.${waiting}`);
}
