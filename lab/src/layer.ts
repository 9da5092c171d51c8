/** Where a sandbox's installed packages and home folder are stored. */

import type { Mounted, Status } from './types';

const LAYER = '/sandbox';

/** The volume that holds them, if one does. */
export function layerVolumeOf({ volumes }: Status): Mounted | undefined {
  return volumes.find(({ target }) => target === LAYER);
}

/** Whether `keep` made this volume for a folder, and so the user does not know it by name. */
export function isKeptForFolder({ source, target }: Mounted): boolean {
  return target === LAYER && source.startsWith('kept-');
}
