/** The side panel. It tracks which sandbox is shown, and whether the panel is visible. */

import type { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ReactWidget } from '@jupyterlab/ui-components';
import { MessageLoop } from '@lumino/messaging';
import { Widget } from '@lumino/widgets';
import * as React from 'react';

import { sandboxIcon } from './icons';
import type { Model } from './model';
import { describeFailure, tryAgain } from './restarts';
import { plain } from './text';
import type { Status } from './types';
import { Action, Note, Problem } from './ui/parts';
import { PanelContext } from './ui/hooks';
import { Activity } from './views/activity';
import { Allowlist } from './views/allowlist';
import { Changes } from './views/changes';
import { Files } from './views/files';
import { Folders } from './views/folders';
import { Jobs } from './views/jobs';
import { Keys } from './views/keys';
import { PortList } from './views/ports';
import { Sandboxes } from './views/sandboxes';
import { Snapshots } from './views/snapshots';
import { Header, Summary } from './views/summary';
import { Waiting } from './views/waiting';

export class Panel extends ReactWidget {
  private _selected?: string;

  constructor(
    private readonly _model: Model,
    private readonly _notebooks: INotebookTracker | null,
    private readonly _openTerminal: (sandbox: Status) => Promise<void>,
  ) {
    super();
    this.id = 'sandbox-panel';
    Object.assign(this.title, { icon: sandboxIcon, caption: 'Sandbox' });
    this.addClass('sk-Panel');
    this.node.tabIndex = -1;
    this.node.setAttribute('role', 'region');
    this.node.setAttribute('aria-label', 'Sandbox');
    _model.changed.connect(() => this.update(), this);
    _notebooks?.currentChanged.connect(() => {
      this.select(undefined);
      this.update();
    }, this);
    document.addEventListener('visibilitychange', () => this._renderNow());
  }

  /** The sandbox that was picked from the list, or else the current notebook's. */
  get sandbox(): Status | undefined {
    return this._model.find(this._selected) ?? this._model.ofKernel(this._currentKernelId);
  }

  select(sandbox: string | undefined): void {
    if (sandbox !== this._selected) {
      this._selected = sandbox;
      this.update();
    }
  }

  protected override onAfterShow(): void {
    this.update();
  }

  protected override onAfterHide(): void {
    this.update();
  }

  protected override onActivateRequest(): void {
    this.node.focus();
  }

  protected render(): React.ReactElement {
    const { sandbox } = this;
    const isPanelVisible = this.isVisible && !document.hidden;
    const kernelId = sandbox ? sandbox.kernel_id : this._currentKernelId;
    const failure = kernelId && this._model.failures.get(kernelId);
    return (
      <PanelContext.Provider value={{ model: this._model, isPanelVisible }}>
        <Header sandbox={sandbox} openTerminal={this._openTerminal} />
        <div className="sk-Panel-body">
          <Problem text={this._model.listError} />
          {failure && (
            <div role="group" aria-label="Failed start">
              <Problem text={`The sandbox could not start.\n${describeFailure(failure)}`} />
              {this._model.contextOf(kernelId) && (
                <div className="sk-Buttons">
                  <Action label="Start the sandbox again" look="accent" run={() => tryAgain(this._model, kernelId)}>
                    Try again
                  </Action>
                </div>
              )}
            </div>
          )}
          {sandbox && sandbox.state !== 'starting' ? (
            <React.Fragment key={sandbox.id}>
              <Summary sandbox={sandbox} />
              <Waiting sandbox={sandbox} />
              <Allowlist sandbox={sandbox} />
              <Keys sandbox={sandbox} />
              <Activity sandbox={sandbox} reveal={id => this._reveal(sandbox, id)} />
              <Folders sandbox={sandbox} />
              <Files sandbox={sandbox} />
              <Changes sandbox={sandbox} />
              <Snapshots sandbox={sandbox} />
              <PortList sandbox={sandbox} />
              <Jobs sandbox={sandbox} />
            </React.Fragment>
          ) : (
            !failure && (
              <div className="sk-Summary">
                <Note>{this._whyEmpty()}</Note>
              </div>
            )
          )}
          <Sandboxes shown={sandbox} select={id => this.select(id)} />
        </div>
      </PanelContext.Provider>
    );
  }

  private get _currentKernelId(): string | undefined {
    return this._notebooks?.currentWidget?.sessionContext.session?.kernel?.id;
  }

  /** Renders at once. `update` waits for an animation frame, and a hidden page gets none. */
  private _renderNow(): void {
    MessageLoop.sendMessage(this, Widget.Msg.UpdateRequest);
  }

  private _whyEmpty(): string {
    const context = this._notebooks?.currentWidget?.sessionContext;
    const kernel = context?.session?.kernel;
    if (this.sandbox || this._model.profileOf(kernel?.name) !== undefined) {
      return 'The sandbox is starting.';
    }
    if (!context) {
      return 'Open a notebook on the Sandboxed Python kernel to see its sandbox here.';
    }
    const name = `“${plain(context.path)}”`;
    return kernel
      ? `${name} is not sandboxed: its code runs with all your rights. To change that, pick the Sandboxed Python kernel.`
      : `${name} has no kernel.`;
  }

  private _notebookOf(sandbox: Status): NotebookPanel | undefined {
    return this._notebooks?.find(panel => panel.sessionContext.session?.kernel?.id === sandbox.kernel_id);
  }

  private _reveal(sandbox: Status, cellId: string): void {
    const notebook = this._notebookOf(sandbox);
    const index = notebook?.content.widgets.findIndex(cell => cell.model.id === cellId) ?? -1;
    if (notebook && index >= 0) {
      notebook.content.activeCellIndex = index;
      void notebook.content.scrollToItem(index);
    }
  }
}
