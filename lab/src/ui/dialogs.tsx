import { Dialog, showDialog } from '@jupyterlab/apputils';
import * as React from 'react';

import { messageOf } from '../text';
import { Words } from './words';

interface Confirmation {
  title: string;
  body: string;
  verb: string;
  checkbox?: string;
}

/** Null if the user declined, which Enter does too. */
export async function confirm({ title, body, verb, checkbox }: Confirmation): Promise<{ isChecked: boolean } | null> {
  const { button, isChecked } = await showDialog({
    title,
    body,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: verb })],
    defaultButton: 0,
    checkbox: checkbox ? { label: checkbox, caption: checkbox } : undefined,
  });
  return button.accept ? { isChecked: isChecked === true } : null;
}

/** For a promise's `catch`. */
export function report(title: string): (error: unknown) => void {
  return error =>
    void showDialog({
      title,
      body: (
        <div className="sk-Lines">
          <Words text={messageOf(error)} />
        </div>
      ),
      buttons: [Dialog.okButton({ label: 'Close' })],
    });
}
