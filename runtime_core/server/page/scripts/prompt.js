// A chat as the messages of a chat completion.

// A message's text, after that of its text files.
export function withFiles({ content, attachments = [] }) {
  const files = attachments
    .filter((file) => !file.url)
    .map(({ name, text }) => {
      const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
      const fence = "`".repeat(longest + 1);
      return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
    });
  return [...files, content].filter(Boolean).join("\n\n");
}

function forServer(message) {
  if (message.role === "assistant") {
    return { role: "assistant", content: message.content, reasoning_content: message.reasoning || undefined };
  }
  const text = withFiles(message);
  const pictures = (message.attachments ?? [])
    .filter((file) => file.url)
    .map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: pictures.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text };
}

export function messagesOf(chat, system) {
  const said = chat.messages.slice(chat.start).filter((message) => message.role === "user" || message.content);
  return [...(system.trim() ? [{ role: "system", content: system }] : []), ...said.map(forServer)];
}

// Where the messages would start without the earlier half of their turns, or undefined if only one turn is left.
export function laterStart(chat) {
  const questions = [...chat.messages.keys()].filter(
    (index) => index >= chat.start && chat.messages[index].role === "user",
  );
  return questions.length > 1 ? questions[Math.floor(questions.length / 2)] : undefined;
}
