// Requests to the annotation server.

const RETRY_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 70_000; // Longer than the server's SQLite busy timeout.

// The server rejected the request, so a retry cannot succeed.
export class HttpError extends Error {}

export async function postRequest(action, body) {
  const response = await fetch(`api/${action}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
    keepalive: action === "release",
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (!response.ok) throw new HttpError(await response.text());
  return response.json();
}

// Retrying is safe, because each write has an idempotency key.
export async function postWithRetry(action, body, onRetry) {
  for (;;) {
    try {
      return await postRequest(action, body);
    } catch (error) {
      if (error instanceof HttpError) throw error;
      onRetry();
      await new Promise((resolve) => setTimeout(resolve, RETRY_INTERVAL_MS));
    }
  }
}
