/** Requests and blocked hosts, with Allow and Deny. */

import * as React from 'react';

import { allow, deny, describeRule, type Question, questionsOf, type Scope, SETTLE_MS } from '../questions';
import { count, plain } from '../text';
import type { Status } from '../types';
import { useModel } from '../ui/hooks';
import { Action, List, Row, Section, Tag } from '../ui/parts';

export function Waiting({ sandbox }: { sandbox: Status }) {
  const questions = questionsOf(sandbox.id, useModel().networks.get(sandbox.id));
  const shapes = questions.map(question => ({ ...question, held: question.held > 0 }));
  return (
    <Section title="Blocked and requested" count={questions.length} isUrgent startsOpen>
      <List empty="Nothing waits for your answer.">
        {questions.map((question, index) => (
          <QuestionRow key={question.rule} question={question} place={JSON.stringify(shapes.slice(0, index + 1))} />
        ))}
      </List>
    </Section>
  );
}

/** A guest can move rows to put another host under the pointer, so Allow pauses whenever `place` changes. */
function QuestionRow({ question, place }: { question: Question; place: string }) {
  const model = useModel();
  const [settled, setSettled] = React.useState('');
  React.useEffect(() => {
    const timer = setTimeout(() => setSettled(place), SETTLE_MS);
    return () => clearTimeout(timer);
  }, [place]);
  const { isRequest, reason, held } = question;
  const rule = describeRule(question.rule);
  const button = (scope: Scope, words: string, label: string) => (
    <Action
      label={label}
      look={scope === 'sandbox' ? 'accent' : undefined}
      isDisabled={settled !== place}
      run={() => allow(model, question, scope)}
    >
      {words}
    </Action>
  );
  return (
    <Row
      name={<strong>{rule}</strong>}
      aside={<Tag tone={isRequest ? 'warn' : 'bad'}>{isRequest ? 'requested' : 'blocked'}</Tag>}
      below={
        <>
          {reason && (
            <div className="sk-Row-more">
              Its code says: <q>{plain(reason)}</q>
            </div>
          )}
          {question.isUpload && (
            <div className="sk-Row-more">
              Downloads already work. Allowing it also lets the code upload there, with a login of its own.
            </div>
          )}
          {held > 0 && <div className="sk-Row-more">Holding {count(held, 'connection')}</div>}
          <div className="sk-Buttons">
            {button('sandbox', 'Allow', `Allow ${rule} until this sandbox ends`)}
            {isRequest && !rule.startsWith('@') && button('once', 'Once', `Allow ${rule} once`)}
            {button('folder', 'Always', `Allow ${rule} always in this folder`)}
            <Action label={`Deny ${rule}`} run={() => deny(model, question)}>
              Deny
            </Action>
          </div>
        </>
      }
    />
  );
}
