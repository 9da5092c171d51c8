/** The client for the server's REST routes. */

import { ServerConnection } from '@jupyterlab/services';

type Query = Record<string, string | number | boolean | string[]>;

interface Failure {
  reason?: string;
  message?: string;
  hint?: string;
}

export class ApiError extends Error {
  readonly reason: string;

  constructor({ reason = '', message = 'The server gave no reason.', hint = '' }: Failure) {
    super(`${message} ${hint}`.trim());
    this.reason = reason;
  }
}

export function hasReason(error: unknown, reason: string): boolean {
  return error instanceof ApiError && error.reason === reason;
}

/** The REST routes below one prefix. */
export class Api {
  constructor(
    readonly settings: ServerConnection.ISettings,
    private readonly _prefix = 'api/sandbox',
  ) {}

  /** Returns a client for the routes of one sandbox. */
  of(id: string): Api {
    return new Api(this.settings, `${this._prefix}/sandboxes/${encodeURIComponent(id)}`);
  }

  async get<T>(route: string, query: Query = {}): Promise<T> {
    return (await this._request(route, query, {})).json() as Promise<T>;
  }

  async post<T>(route: string, body: object = {}, query: Query = {}): Promise<T> {
    return (await this._request(route, query, { method: 'POST', body: JSON.stringify(body) })).json() as Promise<T>;
  }

  async delete(route = ''): Promise<void> {
    await this._request(route, {}, { method: 'DELETE' });
  }

  async upload(path: string, file: Blob): Promise<void> {
    const headers = { 'Content-Type': 'application/octet-stream' };
    await this._request(fileRoute(path), {}, { method: 'PUT', body: file, headers });
  }

  /** Returns a file's URL, for the browser to fetch with its login cookie. */
  downloadUrl(path: string): string {
    const xsrf = /(?:^|; )_xsrf=([^;]*)/.exec(document.cookie)?.[1];
    return this._url(fileRoute(path), xsrf ? { _xsrf: xsrf } : {});
  }

  /** Passes a streamed reply's output to `onText` until it ends. */
  async follow(route: string, query: Query, signal: AbortSignal, onText: (text: string) => void): Promise<void> {
    const response = await this._request(route, query, { signal, headers: { Accept: 'application/jsonl' } });
    const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
    let rest = '';
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = (rest + piece.value).split('\n');
      rest = lines.pop()!;
      for (const line of lines) {
        const { stdout, error } = JSON.parse(line) as { stdout?: string; error?: Failure };
        if (error) {
          throw new ApiError(error);
        }
        onText(stdout ?? '');
      }
    }
  }

  private _url(route: string, query: Query): string {
    const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map(one => [name, String(one)]));
    const path = [this.settings.baseUrl.replace(/\/$/, ''), this._prefix, route].filter(Boolean).join('/');
    return pairs.length ? `${path}?${new URLSearchParams(pairs).toString()}` : path;
  }

  private async _request(route: string, query: Query, init: RequestInit): Promise<Response> {
    const response = await ServerConnection.makeRequest(this._url(route, query), init, this.settings);
    if (!response.ok) {
      const fallback = { message: `The server answered with status ${response.status}.` };
      throw new ApiError((await response.json().catch(() => fallback)) as Failure);
    }
    return response;
  }
}

/** Returns a file's route. A guest names its files, and a browser would resolve `..` into another route. */
function fileRoute(path: string): string {
  const parts = path.split('/');
  if (parts.some(part => part === '.' || part === '..')) {
    throw new ApiError({ message: 'The sandbox listed a path with . or .. in it.', hint: 'Use its terminal instead.' });
  }
  return `files/${parts.map(encodeURIComponent).join('/')}`;
}
