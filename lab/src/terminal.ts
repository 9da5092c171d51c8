/** Lab's terminal, on a shell in a sandbox. The shell ends with its websocket, so there is no reconnecting. */

import type { JupyterFrontEnd } from '@jupyterlab/application';
import { MainAreaWidget, type IThemeManager } from '@jupyterlab/apputils';
import { URLExt } from '@jupyterlab/coreutils';
import type { ServerConnection, Terminal as Service } from '@jupyterlab/services';
import { Terminal } from '@jupyterlab/terminal';
import { Signal } from '@lumino/signaling';

import { sandboxIcon } from './icons';

/** The most characters in one message. It is well below the server's limit. */
const MAX_INPUT_LENGTH = 65_536;

let opened = 0;

export async function openTerminal(
  { shell, serviceManager }: JupyterFrontEnd,
  themes: IThemeManager | null,
  sandbox: string,
  label: string,
): Promise<void> {
  const connection = new Shell(sandbox, serviceManager.serverSettings);
  const content = new Terminal(connection, { theme: 'inherit', closeOnExit: true });
  await content.ready;
  const widget = new MainAreaWidget({ content });
  widget.id = `sandbox-terminal-${++opened}`;
  widget.addClass('sk-Terminal');
  // Keep our title, so that this cannot be mistaken for a terminal on the host.
  const name = () => Object.assign(content.title, { label: `Sandbox: ${label}`, icon: sandboxIcon, closable: true });
  name();
  content.title.changed.connect(name);
  themes?.themeChanged.connect(() => content.setOption('theme', 'inherit'), content);
  content.disposed.connect(() => connection.dispose());
  // Notebook's main area has room only for the notebook, and its older releases have no area beneath.
  const area = 'mode' in shell ? 'main' : document.getElementById('jp-down-stack') ? 'down' : 'left';
  shell.add(widget, area, { mode: 'split-bottom', type: 'Sandbox terminal' });
  shell.activateById(widget.id);
  content.activate();
}

class Shell implements Service.ITerminalConnection {
  readonly messageReceived = new Signal<this, Service.IMessage>(this);
  readonly connectionStatusChanged = new Signal<this, Service.ConnectionStatus>(this);
  readonly disposed = new Signal<this, void>(this);
  readonly model: Service.IModel;
  connectionStatus: Service.ConnectionStatus = 'connecting';
  isDisposed = false;

  private readonly _socket: WebSocket;
  private _exitMessage = "The connection was lost or refused. Jupyter's log says why.";

  constructor(
    readonly name: string,
    readonly serverSettings: ServerConnection.ISettings,
  ) {
    const { wsUrl, appendToken, token } = serverSettings;
    const query = appendToken && token ? URLExt.objectToQueryString({ token }) : '';
    this.model = { name };
    this._socket = new serverSettings.WebSocket(URLExt.join(wsUrl, 'sandbox/panel/terminal', name) + query);
    this._socket.onopen = () => this._setStatus('connected');
    this._socket.onmessage = ({ data }) => this._receive(...(JSON.parse(data as string) as [string, string | number]));
    this._socket.onclose = () => {
      this._setStatus('disconnected');
      this._draw(`\r\n[${this._exitMessage}]\r\n`);
    };
  }

  send({ type, content = [] }: Service.IMessage): void {
    if (this._socket.readyState !== WebSocket.OPEN) {
      return;
    }
    if (type === 'stdin') {
      for (const piece of String(content[0]).match(new RegExp(`.{1,${MAX_INPUT_LENGTH}}`, 'gsu')) ?? []) {
        this._socket.send(JSON.stringify([type, piece]));
      }
    } else {
      this._socket.send(JSON.stringify([type, ...content]));
    }
  }

  reconnect(): Promise<void> {
    return Promise.reject(new Error("A sandbox's terminal cannot reconnect. Open another."));
  }

  shutdown(): Promise<void> {
    this.dispose();
    return Promise.resolve();
  }

  dispose(): void {
    if (!this.isDisposed) {
      this.isDisposed = true;
      this._socket.onclose = this._socket.onmessage = null;
      this._socket.close();
      this.disposed.emit();
      Signal.clearData(this);
    }
  }

  private _receive(kind: string, value: string | number): void {
    if (kind === 'stdout') {
      this._draw(String(value));
    } else if (kind === 'exit' && value === 0) {
      this.dispose();
    } else {
      this._exitMessage = kind === 'exit' ? `The shell ended with status ${value}.` : String(value);
    }
  }

  private _draw(text: string): void {
    this.messageReceived.emit({ type: 'stdout', content: [text] });
  }

  private _setStatus(status: Service.ConnectionStatus): void {
    this.connectionStatus = status;
    this.connectionStatusChanged.emit(status);
  }
}
