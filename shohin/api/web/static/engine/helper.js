// A thread that helps with each step, and sleeps when they stop.

import { serve } from "./host.js";
import { instantiate } from "./kernels.js";

serve(() => ({
  /** @param {Parameters<typeof instantiate>} kernels @param {number} team @param {number} thread @param {Int32Array} steps */
  async join(kernels, team, thread, steps) {
    const { help } = await instantiate(...kernels);
    setTimeout(() => {
      for (let seen = 0; ; help(team, thread, 0)) {
        Atomics.wait(steps, 0, seen);
        seen = Atomics.load(steps, 0);
      }
    });
  },
}));
