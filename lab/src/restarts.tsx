/** Reporting restarts that failed or used old settings, whether or not the panel is open. */

import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import * as React from 'react';

import type { Model } from './model';
import { cutStart, plain } from './text';
import type { StartFailure } from './types';
import { announce, report } from './ui/dialogs';
import { Words } from './ui/words';

const POLL_MS = 100;

export function watchRestarts(model: Model): void {
  const notifications = new Map<string, string>();
  model.restarted.connect((_, kernelId) => {
    const earlier = notifications.get(kernelId);
    if (earlier) {
      notifications.delete(kernelId);
      Notification.dismiss(earlier);
    }
    const sandbox = model.ofKernel(kernelId);
    if (sandbox?.settings_error && !model.failures.has(kernelId)) {
      const summary = `“${cutStart(model.labelOf(sandbox), 40)}” restarted on its last good settings.`;
      const withoutFolders = sandbox.settings_error.replace(/\/\S*\/(?=\S+\.toml)/g, '');
      notifications.set(kernelId, announce('warning', summary, sandbox.settings_error, withoutFolders));
    }
  });

  const shown = new Set<string>();
  model.changed.connect(() => {
    for (const [kernelId, { attempt }] of model.failures) {
      if (!shown.has(attempt) && model.contextOf(kernelId)) {
        shown.add(attempt);
        showFailure(model, kernelId).catch(report('Could not restart the kernel'));
      }
    }
  });
}

async function showFailure(model: Model, kernelId: string): Promise<void> {
  const { message, hint } = model.failures.get(kernelId)!;
  const { button } = await showDialog({
    title: `The sandbox of “${plain(model.contextOf(kernelId)!.path)}” could not start`,
    body: (
      <div className="sk-Lines">
        <p>
          <Words text={plain(message, '\n')} />
        </p>
        <p>
          <Words text={plain(hint, '\n')} />
        </p>
        <p>No cell runs until it starts. Its files and installed packages are as they were.</p>
      </div>
    ),
    buttons: [Dialog.cancelButton({ label: 'Close' }), Dialog.okButton({ label: 'Try Again' })],
  });
  if (button.accept) {
    await tryAgain(model, kernelId);
  }
}

/** Restarts a kernel if it is still failed. One that another tab restarted has variables to lose. */
export async function tryAgain(model: Model, kernelId: string): Promise<void> {
  const context = model.contextOf(kernelId);
  // The failure is known before Lab has reconnected, and until then it ignores another restart.
  while (context?.isRestarting && !context.isDisposed) {
    await new Promise(resolve => setTimeout(resolve, POLL_MS));
  }
  await model.loadFailures();
  if (model.failures.has(kernelId)) {
    await context?.restartKernel();
  }
}

export function describeFailure({ message, hint }: StartFailure): string {
  return plain(`${message}\n${hint}`.trim(), '\n');
}
