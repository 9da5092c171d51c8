/** Where a sandbox's installed packages and home folder are stored. */

import type { Mounted, Status } from './types';

const LAYER = '/sandbox';

/** Returns the volume that holds the sandbox's layer, if there is one. */
export function layerVolumeOf({ volumes }: Status): Mounted | undefined {
  return volumes.find(({ target }) => target === LAYER);
}

/** Returns true if `keep` made this volume for a folder. The user does not know such a volume by name. */
export function isKeptForFolder({ source, target }: Mounted): boolean {
  return target === LAYER && source.startsWith('kept-');
}
