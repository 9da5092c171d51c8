/** Whether a notebook's kernel is sandboxed, in its toolbar. */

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

  /** By the running kernel's kernelspec, and never by the notebook's metadata, which a guest can write. */
  protected render(): React.ReactElement {
    const kernel = this._context.session?.kernel;
    const named = this._model.profileOf(kernel?.name);
    const sandbox = named === undefined ? undefined : this._model.ofKernel(kernel?.id);
    const waiting = sandbox ? questionsOf(sandbox.id, this._model.networks.get(sandbox.id)).length : 0;
    const [state, label, title] = !kernel
      ? ['none', 'No sandbox yet', 'This notebook has no kernel']
      : named === undefined
        ? ['off', 'Not sandboxed', "This notebook's code runs with all your rights"]
        : this._model.failures.has(kernel.id)
          ? ['failed', 'Sandbox failed', 'The sandbox could not start, so no cell runs. Show why']
          : ['on', 'Sandboxed', 'Show the sandbox'];
    const Icon = (state === 'on' ? sandboxIcon : noSandboxIcon).react;
    return (
      <button type="button" className="sk-Badge" data-state={state} title={title} onClick={this._onClick}>
        <Icon tag="span" className="sk-icon" />
        <span>{label}</span>
        {state === 'on' && <span className="sk-Badge-profile">{plain(sandbox?.profile || named!)}</span>}
        {waiting > 0 && (
          <span className="sk-count sk-mod-urgent" role="img" aria-label={`${waiting} waiting`}>
            {waiting}
          </span>
        )}
      </button>
    );
  }
}
