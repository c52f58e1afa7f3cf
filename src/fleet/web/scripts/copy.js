// Copies a button's data-copy text to the clipboard, or shows it in a textarea if clipboard access fails.
addEventListener("click", async ({ target }) => {
  const button = target.closest?.("button[data-copy]");
  if (!button) return;
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.textContent = "Copied";
  } catch {
    const text = createElement("textarea", { value: button.dataset.copy, readOnly: true, rows: 10, ariaLabel: "Text to copy", style: "width: 100%" });
    button.replaceWith(text);
    text.select();
  }
});
