const PAUSE_MS = 300;

/** Returns a trigger for `work`. All calls during a run cause just one more run, since a guest can flood events. */
export function coalesced(work: () => Promise<void>): () => void {
  let isBusy = false;
  let isRequested = false;
  const run = async () => {
    isBusy = true;
    while (isRequested) {
      isRequested = false;
      await work().catch(error => console.warn('The sandbox panel could not update.', error));
      await new Promise(resolve => setTimeout(resolve, PAUSE_MS));
    }
    isBusy = false;
  };
  return () => {
    isRequested = true;
    if (!isBusy) {
      void run();
    }
  };
}
