/** The top of the panel: the sandbox's name and state, and its use of each limit. */

import { refreshIcon, terminalIcon, undoIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { backUp, confirmLosses, lossesOfReset } from '../losses';
import { count, baseName, formatTime, plain, size } from '../text';
import type { Stats, Status } from '../types';
import { useLoaded, useModel } from '../ui/hooks';
import { Action, Problem, Tag } from '../ui/parts';

const NEAR_LIMIT = 0.9;

export function Header({ sandbox, openTerminal }: { sandbox?: Status; openTerminal: (sandbox: Status) => unknown }) {
  const model = useModel();
  const reset = async (sandbox: Status) => {
    const title = `Reset the sandbox of “${model.labelOf(sandbox)}”?`;
    const answer = await confirmLosses(model, sandbox.id, { title, verb: 'Reset', describe: lossesOfReset });
    if (answer?.wantsBackup) {
      await backUp(model, sandbox, 'reset');
    }
    if (answer) {
      await model.api.of(sandbox.id).post('reset');
      model.refresh();
    }
  };
  return (
    <header className="sk-Header">
      <h2>Sandbox</h2>
      {sandbox && (
        <>
          <Action label="Open a terminal in the sandbox" icon={terminalIcon} run={() => openTerminal(sandbox)} />
          <Action label="Reset the sandbox" icon={undoIcon} run={() => reset(sandbox)} />
        </>
      )}
      <Action label="Refresh" icon={refreshIcon} run={() => model.refresh()} />
    </header>
  );
}

export function Summary({ sandbox }: { sandbox: Status }) {
  const model = useModel();
  const { data, problem } = useLoaded(sandbox.id, () => model.api.of(sandbox.id).get<Stats>('stats'), {
    after: [],
    everyMs: 2000,
  });
  const state = data?.state ?? sandbox.state;
  React.useEffect(() => {
    if (state !== sandbox.state) {
      model.readList();
    }
  }, [model, state, sandbox.state]);
  const label = model.labelOf(sandbox);
  const facts = [
    label.includes('/') && `In ${label.slice(0, label.lastIndexOf('/'))}`,
    `Profile ${sandbox.profile}`,
    sandbox.engine,
    sandbox.image !== 'host' && sandbox.image,
    sandbox.expires && `ends ${formatTime(sandbox.expires)}${sandbox.idle_timeout ? ' unless it is used' : ''}`,
  ];
  const meter = (name: string, key: string, used: number, limit: number, words: string) => (
    <Meter
      name={name}
      share={limit ? used / limit : 0}
      words={data ? words : ''}
      isEstimate={estimates.includes(key)}
    />
  );
  const { memory = 0, memory_limit = 0, cpu_percent = 0, cpus = 0, disk = 0, disk_limit = 0 } = data ?? {};
  const estimates = data?.best_effort ?? [];
  return (
    <div className="sk-Summary">
      <div className="sk-Summary-name">
        <strong title={plain(sandbox.name)}>{baseName(label)}</strong>
        <Tag tone={state === 'running' ? 'good' : 'warn'}>{state}</Tag>
      </div>
      <div className="sk-Summary-facts">{plain(facts.filter(Boolean).join(' · '))}</div>
      {meter('Memory', 'memory', memory, memory_limit, `${size(memory)} of ${size(memory_limit)}`)}
      {meter('CPU', 'cpu', cpu_percent / 100, cpus, `${(cpu_percent / 100).toFixed(1)} of ${count(cpus, 'core')}`)}
      {meter('Disk', 'disk', disk, disk_limit, `${size(disk)} of ${size(disk_limit)}`)}
      <Problem text={problem} />
      {state === 'stopped' && <Problem text={plain(sandbox.message ?? '', '\n')} />}
      {sandbox.settings_error && (
        <Problem text={`The sandbox is running on its last good settings.\n${plain(sandbox.settings_error, '\n')}`} />
      )}
      {sandbox.notes.length > 0 && (
        <details className="sk-Summary-notes">
          <summary>{count(sandbox.notes.length, 'note')}</summary>
          {sandbox.notes.map((note, index) => (
            <p key={index}>{plain(note, '\n')}</p>
          ))}
        </details>
      )}
    </div>
  );
}

function Meter({
  name,
  share,
  words,
  isEstimate,
}: {
  name: string;
  share: number;
  words: string;
  isEstimate: boolean;
}) {
  const percent = Math.round(Math.min(share, 1) * 100);
  return (
    <div className="sk-Meter" title={isEstimate ? 'An estimate' : undefined} data-near={share >= NEAR_LIMIT}>
      <span>{name}</span>
      <div className="sk-Meter-bar" role="meter" aria-label={name} aria-valuenow={percent} aria-valuetext={words}>
        <div style={{ width: `${percent}%` }} />
      </div>
      <span className="sk-Meter-words">{words}</span>
    </div>
  );
}
