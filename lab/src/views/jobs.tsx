/** Background jobs and their logs. */

import { caretDownIcon, caretRightIcon, stopIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { cut, messageOf, plain, plainLog } from '../text';
import type { Run, Status } from '../types';
import { confirm } from '../ui/dialogs';
import { PanelContext, useLoaded, useModel } from '../ui/hooks';
import { Action, Entry, List, Problem, Row, Section, Tag } from '../ui/parts';
import { Words } from '../ui/words';

const INITIAL_LINES = 500;
const MAX_CHARACTERS = 100_000;
const DRAW_MS = 200;

export function Jobs({ sandbox }: { sandbox: Status }) {
  const { id } = sandbox;
  const model = useModel();
  const api = model.api.of(id);
  const { data, problem, reload } = useLoaded(id, () => api.get<{ runs: Run[] }>('ps'), {
    after: ['command-run', 'job-ended', 'stopped', 'reset', 'restored'],
  });
  const [shown, setShown] = React.useState<number>();
  const jobs = data?.runs.filter(run => run.kind === 'job');
  const stop = async (job: Run, name: string) => {
    const body = (
      <>
        <p>
          <code>{plain(cut(job.command, 300))}</code>
        </p>
        <p>What it has not saved is lost. Its log, and the files that it wrote, stay.</p>
      </>
    );
    if (await confirm({ title: `Stop “${name}” in “${model.labelOf(sandbox)}”?`, body, verb: 'Stop' })) {
      await api.post('kill', { job: job.id }).finally(reload);
    }
  };
  return (
    <Section title="Background jobs" count={jobs?.filter(job => job.state === 'running').length}>
      <Problem text={problem} />
      <List empty={jobs && 'No job has been started.'}>
        {jobs?.map(job => {
          const name = plain(job.name ?? `Job ${job.id}`);
          const isOpen = shown === job.id;
          return (
            <Row
              key={job.id}
              name={
                <Action
                  label={`Log of ${name}`}
                  icon={isOpen ? caretDownIcon : caretRightIcon}
                  look="link"
                  isExpanded={isOpen}
                  run={() => setShown(isOpen ? undefined : job.id)}
                >
                  {name}
                </Action>
              }
              detail={job.command}
              aside={<State job={job} />}
              below={
                <>
                  {job.message && job.cause !== 'exit' && (
                    <div className="sk-Row-more">
                      <Words text={plain(job.message)} />
                    </div>
                  )}
                  {isOpen && <Log sandbox={id} job={job.id} />}
                </>
              }
            >
              {job.state === 'running' && <Action label={`Stop ${name}`} icon={stopIcon} run={() => stop(job, name)} />}
            </Row>
          );
        })}
      </List>
      <Entry
        label="Command to run in the background"
        placeholder="python -m http.server"
        verb="Start"
        submit={command =>
          api.post<Run>('bg', { command }).then(job => {
            setShown(job.id);
            reload();
          })
        }
      />
    </Section>
  );
}

function State({ job: { state, exit_code } }: { job: Run }) {
  if (state === 'exited') {
    return exit_code ? <Tag tone="bad">{`status ${exit_code}`}</Tag> : <Tag>done</Tag>;
  }
  return <Tag tone={state === 'running' ? 'good' : undefined}>{state}</Tag>;
}

function Log({ sandbox, job }: { sandbox: string; job: number }) {
  const { model, isPanelVisible } = React.useContext(PanelContext);
  const [text, setText] = React.useState('');
  const [problem, setProblem] = React.useState('');
  const node = React.useRef<HTMLPreElement>(null);
  const isAtEnd = React.useRef(true);
  React.useEffect(() => {
    if (!isPanelVisible) {
      return;
    }
    const following = new AbortController();
    let kept = '';
    const timer = setInterval(() => setText(kept), DRAW_MS);
    setProblem('');
    model.api
      .of(sandbox)
      .follow('logs', { job, tail: INITIAL_LINES, follow: true }, following.signal, more => {
        kept = (kept + more).slice(-MAX_CHARACTERS);
      })
      .catch(error => following.signal.aborted || setProblem(messageOf(error)));
    return () => {
      following.abort();
      clearInterval(timer);
    };
  }, [model, isPanelVisible, sandbox, job]);
  React.useLayoutEffect(() => {
    if (isAtEnd.current) {
      node.current?.scrollTo(0, node.current.scrollHeight);
    }
  }, [text]);
  return (
    <>
      <pre
        ref={node}
        className="sk-Log"
        role="log"
        aria-label="Output"
        tabIndex={0}
        onScroll={({ currentTarget: log }) =>
          (isAtEnd.current = log.scrollHeight - log.scrollTop < log.clientHeight + 8)
        }
      >
        {React.useMemo(() => plainLog(text), [text])}
      </pre>
      <Problem text={problem} />
    </>
  );
}
