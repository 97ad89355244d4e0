// One thread's kernels. They call each other through a table, by their places in it.

/** @param {WebAssembly.Module[]} modules @param {WebAssembly.Memory} memory @param {number} stack */
export async function instantiate(modules, memory, stack) {
  const table = new WebAssembly.Table({ element: "anyfunc", initial: modules.length });
  const env = {
    __linear_memory: memory,
    __indirect_function_table: table,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, stack),
  };
  for (const [index, module] of modules.entries()) {
    table.set(index, (await WebAssembly.instantiate(module, { env })).exports.run);
  }
  const kernel =
    (/** @type {number} */ index) =>
    (/** @type {number[]} */ ...values) =>
      table.get(index)(...values.map(BigInt));
  return { plan: kernel(0), lead: kernel(1), help: kernel(2) };
}
