/**
 * The user's sandboxes and their network rules.
 *
 * Nothing here polls. An event only says what to ask for again, since any client of Jupyter's may post one.
 */

import type { ISessionContext } from '@jupyterlab/apputils';
import type { Event, ServiceManager } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { Api, ApiError } from './api';
import { coalesced } from './coalesce';
import { lastName, messageOf, plain } from './text';
import type { NetStatus, Status } from './types';

const SCHEMA = 'urn:sandbox-kernel:event:v1';
const OF_THE_LIST = ['created', 'deleted', 'reset', 'restored', 'rules-changed', 'limit-exceeded'];
const OF_THE_NETWORK = ['requested', 'rules-changed', 'permission-violated'];

export interface Happening {
  sandbox: string;
  kind: string;
}

export class Model {
  readonly api: Api;
  readonly changed = new Signal<this, void>(this);
  readonly happened = new Signal<this, Happening>(this);
  /** Every view is to load again. */
  readonly outdated = new Signal<this, void>(this);
  readonly networks = new Map<string, NetStatus>();
  sandboxes: Status[] = [];
  /** The ids of those that were there when this page opened. */
  earlier?: Set<string>;
  trouble = '';

  private readonly _unread = new Set<string>();
  private _expiry?: number;

  constructor(readonly services: ServiceManager.IManager) {
    this.api = new Api(services.serverSettings);
    services.events.stream.connect((_, event) => this._onEvent(event));
    services.sessions.runningChanged.connect(() => this.changed.emit());
    document.addEventListener('visibilitychange', () => {
      // Events may have been missed while the machine slept. With no sandbox, asking would keep a gateway up.
      if (!document.hidden && this.sandboxes.length) {
        this.readList();
      }
    });
    this.readList();
  }

  /** Listing starts no gateway. */
  readonly readList = coalesced(async () => {
    try {
      this.sandboxes = (await this.api.get<Status[]>('sandboxes')).filter(({ state }) => state !== 'destroyed');
      this.earlier ??= new Set(this.sandboxes.map(({ id }) => id));
      this.trouble = '';
    } catch (error) {
      this.trouble = messageOf(error);
    }
    for (const id of [...this.networks.keys()].filter(id => !this.find(id))) {
      this.networks.delete(id);
    }
    this.sandboxes.forEach(({ id }) => this._unread.add(id));
    this.changed.emit();
    this._readNetworks();
  });

  /** A restart has no event, and brings the settings and mounts as they are now. */
  follow(context: ISessionContext): void {
    let isRestarting = false;
    context.kernelChanged.connect(this.readList);
    context.statusChanged.connect((_, status) => {
      if (status === 'restarting' || status === 'autorestarting') {
        isRestarting = true;
      } else if (status === 'idle' && isRestarting) {
        isRestarting = false;
        this.refresh();
      }
    });
  }

  readNetwork(id: string): void {
    this._unread.add(id);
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

  /** Its notebook's name, if it has one. */
  labelOf(sandbox: Status): string {
    return plain(lastName(this.sessionOf(sandbox)?.name ?? '') || sandbox.name);
  }

  /** The profile that a kernelspec names, or undefined if it is not a sandboxed one. */
  profileOf(kernelName: string | undefined): string | undefined {
    const metadata = this.services.kernelspecs.specs?.kernelspecs[kernelName ?? '']?.metadata;
    const provisioner = metadata?.kernel_provisioner as { provisioner_name?: string; config?: { profile?: string } };
    return provisioner?.provisioner_name === 'sandbox-provisioner'
      ? (provisioner.config?.profile ?? 'default')
      : undefined;
  }

  private readonly _readNetworks = coalesced(async () => {
    const wanted = [...this._unread].filter(id => this.find(id));
    this._unread.clear();
    for (const id of wanted) {
      try {
        const network = await this.api.of(id).get<NetStatus>('net');
        if (this.find(id)) {
          this.networks.set(id, network);
        }
      } catch (error) {
        // One that is starting or has ended has an event on its way.
        if (!(error instanceof ApiError)) {
          throw error;
        }
      }
    }
    this.changed.emit();
    this._awaitExpiry();
  });

  /** A request that runs out has no event. */
  private _awaitExpiry(): void {
    clearTimeout(this._expiry);
    const ends = [...this.networks.values()].flatMap(({ requests }) => requests.map(({ expires }) => expires * 1000));
    if (ends.length) {
      this._expiry = setTimeout(this.readList, Math.max(Math.min(...ends) - Date.now(), 0) + 30_000);
    }
  }

  private _onEvent({ schema_id, sandbox, kind }: Event.Emission): void {
    if (schema_id !== SCHEMA || typeof sandbox !== 'string' || typeof kind !== 'string') {
      return;
    }
    if (OF_THE_LIST.includes(kind) || this.find(sandbox)?.state !== 'running') {
      this.readList();
    } else if (OF_THE_NETWORK.includes(kind)) {
      this.readNetwork(sandbox);
    }
    this.happened.emit({ sandbox, kind });
  }
}
