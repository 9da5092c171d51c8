/** The renderer for the output of `%sandbox preview`. All of its data comes from the guest. */

import { PageConfig } from '@jupyterlab/coreutils';
import type { IRenderMime } from '@jupyterlab/rendermime-interfaces';
import { launchIcon, ReactWidget, refreshIcon } from '@jupyterlab/ui-components';
import * as React from 'react';

import { sandboxIcon } from './icons';
import { openUrl } from './preview-url';
import { Action, Icon, Note, Problem } from './ui/parts';

const MIME_TYPE = 'application/vnd.sandbox-kernel.preview+json';
const MIN_HEIGHT = 80;
const DEFAULT_HEIGHT = 400;
const MAX_HEIGHT = 4000;
const STEP = 40;

class Renderer extends ReactWidget implements IRenderMime.IRenderer {
  private _model?: IRenderMime.IMimeModel;

  renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this._model = model;
    this.update();
    return Promise.resolve();
  }

  protected render(): React.ReactElement | null {
    if (!this._model) {
      return null;
    }
    const { id, port } = (this._model.data[MIME_TYPE] ?? {}) as { id?: unknown; port?: unknown };
    const url = typeof id === 'string' && openUrl(PageConfig.getBaseUrl(), id);
    if (!url || typeof port !== 'number' || !Number.isInteger(port) || port < 1 || port > 65535) {
      return <Problem text="This output names no preview. Run %sandbox preview PORT to get one." />;
    }
    return <Frame key={url} url={url} port={port} isTrusted={this._model.trusted} />;
  }
}

function Frame({ url, port, isTrusted }: { url: string; port: number; isTrusted: boolean }) {
  const [loads, setLoads] = React.useState(Number(isTrusted));
  const [height, setHeight] = React.useState(DEFAULT_HEIGHT);
  const resize = (to: number) => setHeight(Math.round(Math.min(Math.max(to, MIN_HEIGHT), MAX_HEIGHT)));
  const grabbed = React.useRef(0);
  // The notebook would take Enter and the arrows for its own shortcuts.
  return (
    <div className="sk-Preview" data-lm-suppress-shortcuts>
      <div className="sk-Preview-head">
        <Icon icon={sandboxIcon} />
        <span className="sk-Preview-title">Port {port} in the sandbox</span>
        <a className="sk-Link" href={url} target="_blank" rel="noopener noreferrer">
          Open in a new tab
          <Icon icon={launchIcon} />
        </a>
        {loads > 0 && <Action label="Reload the preview" icon={refreshIcon} run={() => setLoads(loads + 1)} />}
      </div>
      {loads > 0 ? (
        <>
          <iframe key={loads} src={url} title={`Preview of port ${port}`} style={{ height }} />
          <div
            className="sk-Preview-grip"
            role="separator"
            tabIndex={0}
            aria-label="Height of the preview"
            aria-valuemin={MIN_HEIGHT}
            aria-valuemax={MAX_HEIGHT}
            aria-valuenow={height}
            onPointerDown={event => {
              event.preventDefault();
              event.currentTarget.setPointerCapture(event.pointerId);
              grabbed.current = event.clientY - height;
            }}
            onPointerMove={event =>
              event.currentTarget.hasPointerCapture(event.pointerId) && resize(event.clientY - grabbed.current)
            }
            onKeyDown={event => {
              const by = { ArrowDown: STEP, ArrowUp: -STEP }[event.key];
              if (by) {
                event.preventDefault();
                resize(height + by);
              }
            }}
          />
        </>
      ) : (
        <div className="sk-Preview-held">
          <Note>This notebook is not trusted, so its preview has not been loaded.</Note>
          <Action label="Load the preview" run={() => setLoads(1)}>
            Load the preview
          </Action>
        </div>
      )}
    </div>
  );
}

const extension: IRenderMime.IExtension = {
  id: 'sandbox-kernel-panel:preview',
  description: 'Shows a web server of a sandbox under a cell.',
  rendererFactory: { safe: true, mimeTypes: [MIME_TYPE], createRenderer: () => new Renderer() },
  rank: 0,
  dataType: 'json',
};

export default extension;
