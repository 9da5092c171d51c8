/** Asking the user about hosts in Lab's notifications, which no kernel can draw on. */

import { Notification } from '@jupyterlab/apputils';

import type { Model } from './model';
import { allow, deny, describeRule, type Question, questionsOf, SETTLE_MS } from './questions';
import { cutStart } from './text';
import type { Status } from './types';
import { MAX_MESSAGE_LENGTH, report } from './ui/dialogs';

/** The most notifications at once. The panel shows all questions. */
const MAX_NOTIFICATIONS = 3;
const BLOCKED_SHOWN_MS = 20_000;
/** How long Lab takes to slide a notification in, or the others into its place. */
const SLIDE_MS = 800;

export class Notifier {
  private readonly _shown = new Map<string, string>();
  private _known = new Set<string>();
  private readonly _seenSandboxes = new Set<string>();
  private _movedAt = 0;

  constructor(
    private readonly _model: Model,
    private readonly _show: (sandbox: string) => void,
  ) {
    _model.changed.connect(() => this._update());
    Notification.manager.changed.connect(() => (this._movedAt = Date.now()));
  }

  private _update(): void {
    const current = new Map<string, [Status, Question]>();
    for (const sandbox of this._model.sandboxes) {
      for (const question of questionsOf(sandbox.id, this._model.networks.get(sandbox.id))) {
        current.set(JSON.stringify([sandbox.id, question.rule, question.isRequest]), [sandbox, question]);
      }
    }
    for (const [key, id] of this._shown) {
      if (!current.has(key) || !Notification.manager.has(id)) {
        this._forget(key);
      }
    }
    const known = new Set([...this._known].filter(key => current.has(key)));
    for (const [key, [sandbox, question]] of current) {
      // Skip hosts that were blocked before this page opened, or in a sandbox with no kernel.
      const isOld = this._model.preexistingIds?.has(sandbox.id) && !this._seenSandboxes.has(sandbox.id);
      const isNews = question.isRequest || (!isOld && sandbox.kernel_id !== null);
      const hasRoom = this._shown.size < MAX_NOTIFICATIONS;
      if (!known.has(key) && isNews && hasRoom) {
        this._shown.set(key, this._ask(sandbox, question));
        if (!question.isRequest) {
          setTimeout(() => {
            this._forget(key);
            this._update();
          }, BLOCKED_SHOWN_MS);
        }
      }
      if (hasRoom || !question.isRequest) {
        known.add(key); // a request waits for its turn
      }
    }
    this._known = known;
    this._model.networks.forEach((_, id) => this._seenSandboxes.add(id));
  }

  private _forget(key: string): void {
    const id = this._shown.get(key);
    if (id) {
      this._shown.delete(key);
      Notification.dismiss(id);
    }
  }

  /** Shows a notification. The guest's reason is left out, because it could look like our own text. */
  private _ask(sandbox: Status, question: Question): string {
    const who = `“${cutStart(this._model.labelOf(sandbox), 30)}”`;
    const asks = question.isUpload ? 'asks to upload or log in to' : 'asks to reach';
    const wasBlocked = `was blocked from ${question.isUpload ? 'uploading or logging in to' : 'reaching'}`;
    const say = (what: string) => `${who} ${question.isRequest ? asks : wasBlocked} ${what}`;
    const message = say(describeRule(question.rule));
    // The end of a host name shows who owns it, so it must not be cut.
    const fits = message.length <= MAX_MESSAGE_LENGTH;
    const answers: Notification.IAction[] = [
      {
        label: 'Allow',
        caption: 'Until this sandbox ends',
        displayType: 'accent',
        callback: event => {
          if (Date.now() - this._movedAt < SLIDE_MS + SETTLE_MS) {
            event.preventDefault();
          } else {
            allow(this._model, question, 'sandbox').catch(report('Not allowed'));
          }
        },
      },
      { label: 'Deny', callback: () => void deny(this._model, question).catch(report('Not denied')) },
    ];
    return Notification.warning(fits ? message : say('a host with a very long name'), {
      autoClose: false,
      actions: [
        ...(fits ? answers : []),
        { label: 'Show', displayType: 'link', callback: () => this._show(sandbox.id) },
      ],
    });
  }
}
