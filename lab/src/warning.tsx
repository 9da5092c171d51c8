/**
 * Asking before a notebook leaves the sandbox.
 *
 * The server refuses to open such a notebook on another kernel, so a change of kernel is the one way out.
 */

import type { ISessionContext } from '@jupyterlab/apputils';
import type { Kernel } from '@jupyterlab/services';
import * as React from 'react';

import { LossList, lossesOfEnding } from './losses';
import type { Model } from './model';
import { messageOf, plain } from './text';
import type { NotebookRecord } from './types';
import { confirm } from './ui/dialogs';

export function warnBeforeLeaving(model: Model, context: ISessionContext): void {
  const change = context.changeKernel.bind(context);
  context.changeKernel = async (options = {}) => {
    await model.services.kernelspecs.ready;
    if (model.profileOf(nameOf(model, options)) !== undefined) {
      return change(options);
    }
    const { kernel, cause } = await lookUp(model, context);
    if (cause) {
      const sandbox = model.ofKernel(context.session?.kernel?.id);
      const isConfirmed = await confirm({
        title: 'Run without a sandbox?',
        body: (
          <>
            <p>
              “{plain(context.path)}” {cause} On this kernel its code can read your files and keys, and reach any host.
              {sandbox && ' Its sandbox ends.'}
            </p>
            {sandbox && <LossList sandbox={sandbox} losses={lossesOfEnding(model, sandbox)} />}
          </>
        ),
        verb: 'Run Unsandboxed',
      });
      if (!isConfirmed) {
        return context.session?.kernel ?? null;
      }
      if (kernel && !context.session) {
        await change({ name: kernel });
      }
    }
    return change(options);
  };
}

function nameOf({ services }: Model, { id, name }: Partial<Kernel.IModel>): string | undefined {
  const running = [...services.kernels.running()].find(kernel => kernel.id === id);
  return id ? (running?.name ?? name) : name || services.kernelspecs.specs?.default;
}

async function lookUp(model: Model, context: ISessionContext): Promise<{ kernel?: string; cause?: string }> {
  try {
    const { kernel, has_run_sandboxed } = await model.panelApi.get<NotebookRecord>('notebook', { path: context.path });
    const cause = has_run_sandboxed ? 'last ran in a sandbox.' : 'may have been written by sandboxed code.';
    return kernel ? { kernel, cause } : {};
  } catch (error) {
    return { cause: `may have last run in a sandbox. The server could not tell: ${messageOf(error)}` };
  }
}
