/** Hosts that wait for the user's Allow or Deny. An answer applies only to the rule that was shown. */

import { Notification } from '@jupyterlab/apputils';

import type { Model } from './model';
import { plain } from './text';
import type { NetStatus } from './types';

/** How long an Allow that has just appeared or moved ignores clicks, which were meant for something else. */
export const SETTLE_MS = 400;

export type Scope = 'once' | 'sandbox' | 'folder';

export interface Question {
  sandbox: string;
  rule: string;
  /** True for an access request, and false for a connection that was blocked. */
  isRequest: boolean;
  reason: string;
  held: number;
  /** The host is allowed for downloads already, and the code tried to upload or log in there. */
  isUpload: boolean;
}

export function questionsOf(sandbox: string, network: NetStatus | undefined): Question[] {
  return [
    ...(network?.requests ?? []).map(({ rule, reason, held }) => ({ sandbox, rule, isRequest: true, reason, held })),
    ...(network?.blocked ?? []).map(rule => ({ sandbox, rule, isRequest: false, reason: '', held: 0 })),
  ].map(question => ({ ...question, isUpload: network?.download_only.includes(question.rule) === true }));
}

export function describeRule(rule: string): string {
  return rule === '*' ? '* (every public host)' : plain(rule);
}

export async function allow(model: Model, { sandbox, rule, isRequest }: Question, scope: Scope): Promise<void> {
  if (isRequest) {
    await changeRules(model, sandbox, 'grant', { rule, scope });
  } else {
    await changeRules(model, sandbox, 'allow', { rules: [rule], scope });
    Notification.success('Allowed. Run the code that was blocked again.', { autoClose: 4000 });
  }
}

export function deny(model: Model, { sandbox, rule, isRequest, isUpload }: Question): Promise<void> {
  // Revoking the host of a refused upload would stop its downloads too.
  return isRequest || isUpload
    ? changeRules(model, sandbox, 'reject', { rule })
    : changeRules(model, sandbox, 'deny', { rules: [rule] });
}

export async function changeRules(
  model: Model,
  sandbox: string,
  verb: 'allow' | 'deny' | 'grant' | 'reject' | 'lock',
  body: object = {},
): Promise<void> {
  try {
    const { notes } = await model.api.of(sandbox).post<{ notes: string[] }>(`net/${verb}`, body);
    // A note may warn, for example, that anybody can register a name under a wildcard.
    if (verb === 'allow' || verb === 'grant') {
      for (const note of notes) {
        Notification.warning(plain(note), { autoClose: 10_000 });
      }
    }
  } finally {
    model.readNetwork(sandbox);
  }
}
