import { URLExt } from '@jupyterlab/coreutils';

/** Jupyter's own page for a preview. It needs a login, and frames the guest's page on another origin. */
export function openUrl(baseUrl: string, id: string): string | undefined {
  return /^[0-9a-f]{8}-[0-9a-f]{16}$/.test(id) ? URLExt.join(baseUrl, 'sandbox/open', id) : undefined;
}
