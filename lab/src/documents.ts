/** The notebooks and other documents that are open in this page, which a restore may change on disk. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { NotebookPanel } from '@jupyterlab/notebook';

import type { Api } from './api';
import type { NotebookRecord } from './types';

export type OpenDocument = Pick<NotebookPanel['context'], 'path' | 'isDisposed' | 'save' | 'revert'> & {
  model: { dirty: boolean };
};

export class Documents {
  constructor(private readonly _shell: JupyterFrontEnd.IShell) {}

  /** Finds the open documents below a host folder, keyed by their relative paths. */
  async below(panelApi: Api, folder: string): Promise<Map<string, OpenDocument>> {
    const found = new Map<string, OpenDocument>();
    for (const widget of [...this._shell.widgets('main')]) {
      const document = (widget as { context?: OpenDocument }).context;
      if (!document?.path) {
        continue;
      }
      const { file } = await panelApi.get<NotebookRecord>('notebook', { path: document.path });
      if (file.startsWith(`${folder}/`)) {
        found.set(file.slice(folder.length + 1), document);
      }
    }
    return found;
  }
}
