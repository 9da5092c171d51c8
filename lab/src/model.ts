/**
 * The user's sandboxes and their network rules.
 *
 * Nothing here polls. An event only says what to ask for again, since any client of Jupyter's may post one.
 */

import type { ISessionContext } from '@jupyterlab/apputils';
import { PathExt } from '@jupyterlab/coreutils';
import type { Event, ServiceManager } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Api, ApiError } from './api';
import { coalesced } from './coalesce';
import type { Documents } from './documents';
import { baseName, messageOf, plain } from './text';
import type { NetStatus, StartFailure, Status } from './types';

const SCHEMA = 'urn:sandbox-kernel:event:v1';
const KERNEL_ACTIONS = 'https://events.jupyter.org/jupyter_server/kernel_actions/v1';
const LIST_EVENTS = ['created', 'deleted', 'stopped', 'reset', 'restored', 'rules-changed', 'limit-exceeded'];
const NETWORK_EVENTS = ['requested', 'rules-changed', 'permission-violated'];

export interface SandboxEvent {
  sandbox: string;
  kind: string;
}

export class Model {
  readonly api: Api;
  /** The routes that are private to the panel. */
  readonly panelApi: Api;
  readonly changed = new Signal<this, void>(this);
  readonly eventReceived = new Signal<this, SandboxEvent>(this);
  /** Emitted when every view must reload. */
  readonly outdated = new Signal<this, void>(this);
  /** Emits a kernel's id after its restart, once the list shows the result. */
  readonly restarted = new Signal<this, string>(this);
  readonly networks = new Map<string, NetStatus>();
  sandboxes: Status[] = [];
  /** The kernels whose last restart could not start a sandbox, by kernel id. */
  failures = new Map<string, StartFailure>();
  /** The ids of the sandboxes that existed when this page opened. */
  preexistingIds?: Set<string>;
  listError = '';

  private readonly _staleNetworks = new Set<string>();
  private readonly _contexts = new Set<ISessionContext>();
  private _expiry?: number;
  private _loadingFailures = Promise.resolve();
  private _loadingSandboxes = Promise.resolve();

  constructor(
    readonly services: ServiceManager.IManager,
    readonly documents: Documents,
  ) {
    this.api = new Api(services.serverSettings);
    this.panelApi = new Api(services.serverSettings, 'sandbox/panel');
    services.events.stream.connect((_, event) =>
      event.schema_id === KERNEL_ACTIONS ? this._onKernelAction(event) : this._onEvent(event),
    );
    services.sessions.runningChanged.connect(() => this.changed.emit());
    document.addEventListener('visibilitychange', () => {
      // Events may have been missed while the machine slept. With no sandbox, asking would keep a gateway up.
      if (!document.hidden && this.sandboxes.length) {
        this.readList();
      }
      // Lab does not ask for the sessions while the page is hidden.
      if (!document.hidden && this._contexts.size) {
        this._readSessions();
      }
    });
    this.readList();
  }

  readonly readList = coalesced(() => this.loadList());

  /** Resolves once the list is no older than this call. Listing starts no gateway. */
  async loadList(): Promise<void> {
    // The failures do not wait for the list, since a gateway that does not answer may be their cause.
    this._loadingSandboxes = this._loadingSandboxes.then(() => this._loadSandboxes());
    await Promise.all([this.loadFailures(), this._loadingSandboxes]);
  }

  loadFailures(): Promise<void> {
    this._loadingFailures = this._loadingFailures.then(() => this._loadFailures());
    return this._loadingFailures;
  }

  private async _loadFailures(): Promise<void> {
    try {
      this.failures = new Map(Object.entries(await this.panelApi.get<Record<string, StartFailure>>('failures')));
      this.changed.emit();
    } catch (error) {
      console.warn('The sandbox panel could not ask for failed restarts.', error);
    }
  }

  private async _loadSandboxes(): Promise<void> {
    try {
      this.sandboxes = (await this.api.get<Status[]>('sandboxes')).filter(({ state }) => state !== 'destroyed');
      this.preexistingIds ??= new Set(this.sandboxes.map(({ id }) => id));
      this.listError = '';
    } catch (error) {
      this.listError = messageOf(error);
    }
    for (const id of [...this.networks.keys()].filter(id => !this.find(id))) {
      this.networks.delete(id);
    }
    this.sandboxes.forEach(({ id }) => this._staleNetworks.add(id));
    this.changed.emit();
    this._readNetworks();
  }

  /** Keeps track of an open notebook. Jupyter has no event for its rename, or for a restart after a crash. */
  follow(context: ISessionContext): void {
    if (this._contexts.has(context)) {
      return;
    }
    this._contexts.add(context);
    context.disposed.connect(() => this._contexts.delete(context));
    context.kernelChanged.connect(this.readList);
    context.propertyChanged.connect(() => this.changed.emit());
    let hasCrashed = false;
    context.statusChanged.connect((_, status) => {
      const kernel = context.session?.kernel;
      if (status === 'autorestarting') {
        hasCrashed = true;
      } else if (status === 'idle' && hasCrashed && kernel) {
        hasCrashed = false;
        void this._afterRestart(kernel.id);
      }
    });
  }

  /** Returns the session context of the open notebook that has this kernel. */
  contextOf(kernelId: string | null): ISessionContext | undefined {
    return [...this._contexts].find(context => context.session?.kernel?.id === kernelId);
  }

  readNetwork(id: string): void {
    this._staleNetworks.add(id);
    this._readNetworks();
  }

  refresh(): void {
    this.readList();
    this.outdated.emit();
  }

  find(id: string | undefined): Status | undefined {
    return this.sandboxes.find(sandbox => sandbox.id === id);
  }

  ofKernel(id: string | undefined): Status | undefined {
    return this.sandboxes.findLast(sandbox => sandbox.kernel_id === id);
  }

  sessionOf(sandbox: Status) {
    return [...this.services.sessions.running()].find(({ kernel }) => kernel?.id === sandbox.kernel_id);
  }

  /** Returns the path of the sandbox's notebook, or else the sandbox's name. */
  labelOf(sandbox: Status): string {
    // Lab starts a session under a made-up path in the notebook's folder.
    const session = this.sessionOf(sandbox);
    const path = session?.name && PathExt.join(PathExt.dirname(session.path), baseName(session.name));
    return plain(this.contextOf(sandbox.kernel_id)?.path || path || sandbox.name);
  }

  /** Returns the profile that a kernelspec names, or undefined if it is not sandboxed. */
  profileOf(kernelName: string | undefined): string | undefined {
    const metadata = this.services.kernelspecs.specs?.kernelspecs[kernelName ?? '']?.metadata;
    const provisioner = metadata?.kernel_provisioner as { provisioner_name?: string; config?: { profile?: string } };
    return provisioner?.provisioner_name === 'sandbox-provisioner'
      ? (provisioner.config?.profile ?? 'default')
      : undefined;
  }

  private readonly _readSessions = coalesced(() => this.services.sessions.refreshRunning());

  /** Reloads everything, because a restart applies the current settings and mounts. */
  private async _afterRestart(kernelId: string): Promise<void> {
    await this.loadList();
    this.outdated.emit();
    this.restarted.emit(kernelId);
  }

  private readonly _readNetworks = coalesced(async () => {
    const staleIds = [...this._staleNetworks].filter(id => this.find(id));
    this._staleNetworks.clear();
    for (const id of staleIds) {
      try {
        const network = await this.api.of(id).get<NetStatus>('net');
        if (this.find(id)) {
          this.networks.set(id, network);
        }
      } catch (error) {
        // The sandbox is starting or has ended, and an event will follow.
        if (!(error instanceof ApiError)) {
          throw error;
        }
      }
    }
    this.changed.emit();
    this._awaitExpiry();
  });

  /** Schedules a reload for when the first request expires, because that has no event. */
  private _awaitExpiry(): void {
    clearTimeout(this._expiry);
    const ends = [...this.networks.values()].flatMap(({ requests }) => requests.map(({ expires }) => expires * 1000));
    if (ends.length) {
      this._expiry = setTimeout(this.readList, Math.max(Math.min(...ends) - Date.now(), 0) + 30_000);
    }
  }

  private _onKernelAction({ action, kernel_id }: Event.Emission): void {
    if (action === 'shutdown') {
      // Another tab may have changed a notebook's kernel, which Lab would notice only at its next poll.
      this._readSessions();
    } else if (action === 'restart' && typeof kernel_id === 'string') {
      void this._afterRestart(kernel_id);
    }
  }

  private _onEvent({ schema_id, sandbox, kind }: Event.Emission): void {
    if (schema_id !== SCHEMA || typeof sandbox !== 'string' || typeof kind !== 'string') {
      return;
    }
    if (LIST_EVENTS.includes(kind) || this.find(sandbox)?.state !== 'running') {
      this.readList();
    } else if (NETWORK_EVENTS.includes(kind)) {
      this.readNetwork(sandbox);
    }
    this.eventReceived.emit({ sandbox, kind });
  }
}
