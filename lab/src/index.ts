import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, IThemeManager, IToolbarWidgetRegistry } from '@jupyterlab/apputils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';

import { Badge } from './badge';
import { Documents } from './documents';
import { Model } from './model';
import { Notifier } from './notifier';
import { Panel } from './panel';
import { watchRestarts } from './restarts';
import { openTerminal } from './terminal';
import type { Status } from './types';
import { report } from './ui/dialogs';
import { warnBeforeLeaving } from './warning';

const SHOW = 'sandbox:show-panel';
const TERMINAL = 'sandbox:open-terminal';

function activate(
  app: JupyterFrontEnd,
  toolbars: IToolbarWidgetRegistry,
  notebooks: INotebookTracker | null,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  themes: IThemeManager | null,
): void {
  const model = new Model(app.serviceManager, new Documents(app.shell));
  const terminal = (sandbox: Status) => openTerminal(app, themes, sandbox.id, model.labelOf(sandbox));
  const panel = new Panel(model, notebooks, terminal);
  const show = (sandbox?: string) => {
    panel.select(sandbox);
    if (!panel.isVisible) {
      app.shell.activateById(panel.id);
    }
    panel.activate();
  };
  app.shell.add(panel, 'right', { rank: 50, type: 'Sandbox' });
  panel.node.addEventListener('keydown', ({ key }) => key === 'Escape' && app.shell.currentWidget?.activate());
  restorer?.add(panel, panel.id);
  new Notifier(model, show);
  watchRestarts(model);

  toolbars.addFactory<NotebookPanel>(
    'Notebook',
    'sandbox',
    ({ sessionContext }) => new Badge(model, sessionContext, () => show()),
  );
  app.docRegistry.addWidgetExtension('Notebook', {
    createNew: ({ sessionContext, node }: NotebookPanel) => {
      // Working in a notebook switches the panel back to that notebook's sandbox.
      for (const type of ['focusin', 'pointerdown', 'keydown']) {
        node.addEventListener(type, () => panel.select(undefined), true);
      }
      warnBeforeLeaving(model, sessionContext);
      model.follow(sessionContext);
    },
  });

  app.commands.addCommand(SHOW, { label: 'Show the Sandbox Panel', execute: () => show() });
  app.commands.addCommand(TERMINAL, {
    label: 'Open a Terminal in the Sandbox',
    isEnabled: () => panel.sandbox !== undefined,
    execute: () => panel.sandbox && terminal(panel.sandbox).catch(report('No terminal')),
  });
  for (const command of [SHOW, TERMINAL]) {
    palette?.addItem({ command, category: 'Sandbox' });
  }
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'sandbox-kernel-panel:panel',
  description: 'Shows whether a notebook is sandboxed, and lets its user see into the sandbox and answer it.',
  autoStart: true,
  requires: [IToolbarWidgetRegistry],
  optional: [INotebookTracker, ICommandPalette, ILayoutRestorer, IThemeManager],
  activate,
};

export default plugin;
