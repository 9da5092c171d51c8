import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { cut, messageOf, plain } from '../text';
import { Words } from './words';

/** The longest notification that Lab shows in full. */
export const MAX_MESSAGE_LENGTH = 140;

interface Confirmation {
  title: string;
  body: React.ReactNode;
  verb: string;
  /** The label of a second button that accepts. */
  alternative?: string;
  checkbox?: string;
}

interface Accepted {
  isChecked: boolean;
  isAlternative: boolean;
}

/** Asks for confirmation. Returns null if the user declined. Enter declines too. */
export async function confirm({ title, body, verb, alternative, checkbox }: Confirmation): Promise<Accepted | null> {
  const dialog = new Dialog({
    title,
    body: <div className="sk-Lines">{body}</div>,
    buttons: [
      Dialog.cancelButton(),
      ...(alternative ? [Dialog.okButton({ label: alternative })] : []),
      Dialog.warnButton({ label: verb }),
    ],
    defaultButton: 0,
    checkbox: checkbox ? { label: checkbox, caption: checkbox } : undefined,
  });
  dialog.addClass('sk-Confirm');
  const { button, isChecked } = await dialog.launch();
  return button.accept ? { isChecked: isChecked === true, isAlternative: button.label === alternative } : null;
}

/** The body of a wide dialog that has lists to scroll through with the keyboard. */
export function scrollingBody(content: React.ReactElement): ReactWidget {
  const body = ReactWidget.create(content);
  // The dialog picks its first focusable element before React has rendered any.
  body.node.tabIndex = -1;
  body.node.onfocus = () => body.node.querySelector<HTMLElement>('[tabindex]')?.focus();
  return body;
}

function inform(title: string, text: string): void {
  void showDialog({
    title,
    body: (
      <div className="sk-Lines">
        <Words text={text} />
      </div>
    ),
    buttons: [Dialog.okButton({ label: 'Close' })],
  });
}

/** Returns a handler for a promise's `catch` that shows the error in a dialog. */
export function report(title: string): (error: unknown) => void {
  return error => inform(title, messageOf(error));
}

/** Shows a notification with as much of `brief` as fits, and a button for all the details. Returns its id. */
export function announce(type: 'success' | 'warning', summary: string, details = '', brief = details): string {
  const text = plain(details, '\n');
  return Notification.emit(cut(`${summary}\n${plain(brief, '\n')}`.trim(), MAX_MESSAGE_LENGTH), type, {
    autoClose: type === 'warning' ? false : text ? 15_000 : 5000,
    actions: text ? [{ label: 'Details', displayType: 'link', callback: () => inform(summary, text) }] : [],
  });
}
