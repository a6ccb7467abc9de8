// Turns counters into rates a second.

const WINDOW_MS = 3500;
const FIELDS = ["received", "sent", "bytes_in", "bytes_out"];

export class Meter {
  #samples = [];
  rates = Object.fromEntries(FIELDS.map((field) => [field, 0]));

  add(counters) {
    const at = performance.now();
    const samples = this.#samples;
    // Counters start again with each connection.
    if (counters.bytes_in < samples.at(-1)?.bytes_in) samples.length = 0;
    samples.push({ ...counters, at });
    while (samples.length > 2 && at - samples[0].at > WINDOW_MS) samples.shift();
    const seconds = (at - samples[0].at) / 1000;
    for (const field of FIELDS) {
      this.rates[field] = seconds ? (counters[field] - samples[0][field]) / seconds : 0;
    }
    return this.rates;
  }
}
