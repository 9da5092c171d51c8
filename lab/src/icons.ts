import { LabIcon } from '@jupyterlab/ui-components';

function icon(name: string, shapes: string): LabIcon {
  const svgstr =
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">' +
    `<g class="jp-icon3" fill="#616161" fill-rule="evenodd">${shapes}</g></svg>`;
  return new LabIcon({ name: `sandbox-kernel:${name}`, svgstr });
}

const SHIELD = 'M12 1.5 3.5 4.7v6.4c0 5.3 3.5 9.5 8.5 11.4 5-1.9 8.5-6.1 8.5-11.4V4.7z';

export const sandboxIcon = icon(
  'sandbox',
  `<path d="${SHIELD}M7 8.7l1.3-1.4 4.4 4.1-4.4 4.1L7 14.1l2.9-2.7zM12.5 13.7h4.7v1.8h-4.7z"/>`,
);

export const noSandboxIcon = icon(
  'no-sandbox',
  `<path d="${SHIELD}M12 3.6l6.5 2.5v5c0 4.2-2.6 7.6-6.5 9.2-3.9-1.6-6.5-5-6.5-9.2v-5z"/>` +
    '<path d="M2.9 1.5l19.6 19.6-1.4 1.4L1.5 2.9z"/>',
);
