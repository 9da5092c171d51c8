const PAUSE_MS = 300;

/** Runs `work` at once, and once more afterwards however often it was asked for meanwhile. A guest can flood events. */
export function coalesced(work: () => Promise<void>): () => void {
  let isBusy = false;
  let isWanted = false;
  const run = async () => {
    isBusy = true;
    while (isWanted) {
      isWanted = false;
      await work().catch(error => console.warn('The sandbox panel could not update.', error));
      await new Promise(resolve => setTimeout(resolve, PAUSE_MS));
    }
    isBusy = false;
  };
  return () => {
    isWanted = true;
    if (!isBusy) {
      void run();
    }
  };
}
