/** The toolbar badge that shows whether a notebook's kernel is sandboxed. */

import type { ISessionContext } from '@jupyterlab/apputils';
import { ReactWidget } from '@jupyterlab/ui-components';
import * as React from 'react';

import { noSandboxIcon, sandboxIcon } from './icons';
import type { Model } from './model';
import { questionsOf } from './questions';
import { plain } from './text';

export class Badge extends ReactWidget {
  constructor(
    private readonly _model: Model,
    private readonly _context: ISessionContext,
    private readonly _onClick: () => void,
  ) {
    super();
    this.addClass('sk-BadgeItem');
    _model.changed.connect(() => this.update(), this);
    _model.services.kernelspecs.specsChanged.connect(() => this.update(), this);
    _context.kernelChanged.connect(() => this.update(), this);
  }

  /** Uses the running kernel's kernelspec, and never the notebook's metadata, which a guest can write. */
  protected render(): React.ReactElement {
    const kernel = this._context.session?.kernel;
    const profile = this._model.profileOf(kernel?.name);
    const sandbox = profile === undefined ? undefined : this._model.ofKernel(kernel?.id);
    const waiting = sandbox ? questionsOf(sandbox.id, this._model.networks.get(sandbox.id)).length : 0;
    const { state, label, title } = this._appearance();
    const Icon = (state === 'on' ? sandboxIcon : noSandboxIcon).react;
    return (
      <button type="button" className="sk-Badge" data-state={state} title={title} onClick={this._onClick}>
        <Icon tag="span" className="sk-icon" />
        <span>{label}</span>
        {state === 'on' && <span className="sk-Badge-profile">{plain(sandbox?.profile || profile!)}</span>}
        {waiting > 0 && (
          <span className="sk-count sk-mod-urgent" role="img" aria-label={`${waiting} waiting`}>
            {waiting}
          </span>
        )}
      </button>
    );
  }

  private _appearance(): { state: string; label: string; title: string } {
    const kernel = this._context.session?.kernel;
    if (!kernel) {
      return { state: 'none', label: 'No sandbox yet', title: 'This notebook has no kernel' };
    }
    if (this._model.profileOf(kernel.name) === undefined) {
      return { state: 'off', label: 'Not sandboxed', title: "This notebook's code runs with all your rights" };
    }
    if (this._model.failures.has(kernel.id)) {
      return {
        state: 'failed',
        label: 'Sandbox failed',
        title: 'The sandbox could not start, so no cell runs. Show why',
      };
    }
    return { state: 'on', label: 'Sandboxed', title: 'Show the sandbox' };
  }
}
