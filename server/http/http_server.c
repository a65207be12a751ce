#include "server/http/http_server.h"

#include "common/atomic_file.h"
#include "common/dynamic_library.h"
#include "common/escape.h"
#include "server/http/connection_limiter.h"
#include "server/http/request.h"

#include <fcntl.h>
#include <malloc.h>
#include <microhttpd.h>
#include <signal.h>
#include <unistd.h>

#define MHD_FUNCTIONS(X)                                                                                     \
	X(MHD_start_daemon)                                                                                  \
	X(MHD_stop_daemon)                                                                                   \
	X(MHD_get_connection_info)                                                                           \
	X(MHD_get_connection_values_n)                                                                       \
	X(MHD_lookup_connection_value)                                                                       \
	X(MHD_basic_auth_get_username_password)                                                              \
	X(MHD_create_response_from_fd64)                                                                     \
	X(MHD_add_response_header)                                                                           \
	X(MHD_queue_response)                                                                                \
	X(MHD_destroy_response)                                                                              \
	X(MHD_free)

#define BEARER "Bearer "

static constexpr int CONNECTION_BUFFER_SIZE = 32 << 10; /* For the request and response headers. */
static constexpr int SEND_IDLE_TIMEOUT = 60;		/* Seconds without progress during a response. */
static constexpr int WARNINGS_MAX = 4;
static constexpr int WARNING_LENGTH_MAX = 400;

static BM_LIBRARY(MHD_FUNCTIONS) mhd; /* Loaded by bm_http_open(). */

struct bm_http_server {
	const struct bm_auth *auth;
	const struct bm_http_options *options;
	struct bm_listener listener;
	struct bm_limiter limiter;
	struct MHD_Daemon *daemon;
};

static const struct http_route {
	const char *path;
	bm_http_handler *handler;
	size_t parameter_count;
	enum bm_request_class request_class;
	bool is_prefix, is_public;
} routes[] = {
	{ "/", bm_http_serve_index, BM_QUERY_FILTER_COUNT, .request_class = BM_REQUEST_LISTING },
	{ "/style.css", bm_http_serve_stylesheet, .parameter_count = 0 },
	{ "/binaries", bm_http_serve_binaries, BM_QUERY_FILTER_COUNT, .request_class = BM_REQUEST_LISTING },
	{ "/profiles/", bm_http_serve_profile, BM_QUERY_PARAMETER_COUNT, BM_REQUEST_EXPORT,
	  .is_prefix = true },
	{ "/services/", bm_http_serve_service_profile, BM_QUERY_PARAMETER_COUNT, BM_REQUEST_EXPORT,
	  .is_prefix = true },
	{ "/metrics", bm_http_serve_metrics, .parameter_count = 0 },
	{ "/healthz", bm_http_serve_health, .is_public = true },
};

struct http_transaction {
	struct bm_http_server *http;
	struct MHD_Connection *connection;
	const char *path, *method, *version;
	const struct http_route *route; /* NULL for an unknown path */
	size_t host_header_count;
	struct bm_http_request request;
};

static const char *get_header(const struct http_transaction *transaction, const char *name)
{
	return mhd.MHD_lookup_connection_value(transaction->connection, MHD_HEADER_KIND, name);
}

static const struct http_route *find_route(const char *path)
{
	for (const struct http_route *route = routes; route < routes + BM_COUNT(routes); route++)
		if (route->is_prefix ? bm_starts_with(path, route->path) : !strcmp(path, route->path))
			return route;
	return nullptr;
}

static bool is_authenticated(const struct http_transaction *transaction)
{
	const struct bm_auth *auth = transaction->http->auth;
	const char *authorization = get_header(transaction, MHD_HTTP_HEADER_AUTHORIZATION) ?: "";
	char *password = nullptr;

	if (!*auth->token)
		return true;
	if (!strncasecmp(authorization, BEARER, strlen(BEARER))) {
		authorization += strlen(BEARER);
		return bm_auth_matches_token(auth, authorization + strspn(authorization, " "));
	}

	char *user = mhd.MHD_basic_auth_get_username_password(transaction->connection, &password);
	bool is_valid = password && bm_auth_matches_token(auth, password);

	mhd.MHD_free(user);
	mhd.MHD_free(password);
	return is_valid;
}

static enum MHD_Result parse_value(void *context, enum MHD_ValueKind kind, const char *name, size_t name_size,
				   const char *value, size_t value_size)
{
	struct http_transaction *transaction = context;
	struct bm_http_request *request = &transaction->request;

	if (kind == MHD_HEADER_KIND)
		transaction->host_header_count += !strcasecmp(name, MHD_HTTP_HEADER_HOST);
	else if (strlen(name) != name_size || (value && strlen(value) != value_size))
		(void)bm_http_reject(request, MHD_HTTP_BAD_REQUEST,
				     "the parameter \"%.100s\" contains a NUL byte", name);
	else if ((*name || value) && bm_query_add(&request->query, name, value, &request->err))
		request->error_status = MHD_HTTP_BAD_REQUEST;
	return request->error_status ? MHD_NO : MHD_YES;
}

static int check_host(struct http_transaction *transaction)
{
	const char *host = get_header(transaction, MHD_HTTP_HEADER_HOST);

	mhd.MHD_get_connection_values_n(transaction->connection, MHD_HEADER_KIND, parse_value, transaction);
	/* Load balancers send health checks as HTTP/1.0, which has no Host header and which browsers do not
	 * use. */
	if (transaction->host_header_count > 1 ||
	    (!host && strcmp(transaction->version, MHD_HTTP_VERSION_1_0) != 0))
		return bm_http_reject(&transaction->request, MHD_HTTP_BAD_REQUEST,
				      "the request must have exactly one Host header");
	if (host && !bm_auth_allows_host(transaction->http->auth, host))
		return bm_http_reject(
			&transaction->request, MHD_HTTP_FORBIDDEN,
			"Host \"%.100s\" is not allowed; use localhost or an IP address, or start the server with --allow-host NAME",
			host);
	return 0;
}

static bool has_body(const struct http_transaction *transaction)
{
	return get_header(transaction, MHD_HTTP_HEADER_TRANSFER_ENCODING) ||
	       strcmp(get_header(transaction, MHD_HTTP_HEADER_CONTENT_LENGTH) ?: "0", "0") != 0;
}

static int validate_request(struct http_transaction *transaction)
{
	struct bm_http_request *request = &transaction->request;
	const struct http_route *route = transaction->route;
	int rc = check_host(transaction);

	if (rc)
		return rc;
	request->is_authenticated = is_authenticated(transaction);
	if (!request->is_authenticated && !(route && route->is_public))
		return bm_http_reject(
			request, MHD_HTTP_UNAUTHORIZED,
			"authentication required: send the server's token as \"Authorization: Bearer TOKEN\" or as the password of any user");
	if (strcmp(transaction->method, "GET") && strcmp(transaction->method, "HEAD"))
		return bm_http_reject(request, MHD_HTTP_METHOD_NOT_ALLOWED, "only GET and HEAD are allowed");
	if (has_body(transaction))
		return bm_http_reject(request, MHD_HTTP_BAD_REQUEST, "a request cannot have a body");
	if (!route)
		return bm_http_reject(
			request, MHD_HTTP_NOT_FOUND,
			"unknown path; the endpoints are /, /binaries, /profiles/BUILD_ID, /services/SERVICE/profiles/FILE_NAME, /metrics and /healthz");
	request->path_suffix = transaction->path + strlen(route->path);
	request->query.parameter_count = route->parameter_count;
	mhd.MHD_get_connection_values_n(transaction->connection, MHD_GET_ARGUMENT_KIND, parse_value,
					transaction);
	return request->error_status ? -EINVAL : 0;
}

static int run_handler(struct http_transaction *transaction)
{
	struct bm_http_request *request = &transaction->request;
	struct bm_limiter *limiter = &transaction->http->limiter;

	if (!bm_limiter_acquire(limiter, transaction->route->request_class))
		return bm_http_reject(request, MHD_HTTP_SERVICE_UNAVAILABLE,
				      "the server is busy with other requests; try again in a moment");

	int rc = transaction->route->handler(request);

	bm_limiter_release(limiter, transaction->route->request_class);
	if (!rc && !bm_flush_stream(request->body))
		return bm_fail_errno(&request->err, "cannot buffer the response");
	return rc;
}

/* Replaces the response body with the error message. Returns the HTTP status. */
static unsigned write_error_response(struct bm_http_request *request)
{
	char *remaining = request->err.message;

	if (!request->error_status)
		bm_warn(request->options->logger, "a request failed: %s", remaining);
	fclose(request->body);
	request->body = bm_spool_open();
	request->content_type = BM_HTTP_TEXT;
	request->security_policy = nullptr;
	*request->disposition = 0;
	while (remaining && request->body) {
		bm_write_escaped(request->body, strsep(&remaining, BM_ERROR_LINE_BREAK));
		fputs(remaining ? "\n  " : "\n", request->body);
	}
	return request->error_status ?: MHD_HTTP_INTERNAL_SERVER_ERROR;
}

static void add_warnings(struct MHD_Response *response, char *remaining)
{
	for (size_t count = 0; remaining && count < WARNINGS_MAX;) {
		char *line = strsep(&remaining, BM_ERROR_LINE_BREAK);

		line[strnlen(line, WARNING_LENGTH_MAX)] = 0;
		line = *line ? bm_escape_text(line) : nullptr;
		count += line && mhd.MHD_add_response_header(response, "Branchmill-Warning", line);
		free(line);
	}
}

static bool add_headers(struct MHD_Response *response, unsigned status, struct bm_http_request *request)
{
	const struct {
		bool applies;
		const char *name, *value;
	} headers[] = {
		{ true, "Content-Type", request->content_type },
		{ true, "Content-Security-Policy",
		  request->security_policy ?: "default-src 'none'; frame-ancestors 'none'" },
		{ true, "X-Content-Type-Options", "nosniff" },
		{ true, "Cross-Origin-Resource-Policy", "same-origin" },
		{ true, "Cache-Control", "no-store" },
		{ *request->disposition, "Content-Disposition", request->disposition },
		{ status == MHD_HTTP_UNAUTHORIZED, "WWW-Authenticate", "Basic realm=\"branchmill\"" },
		{ status == MHD_HTTP_UNAUTHORIZED, "WWW-Authenticate", "Bearer realm=\"branchmill\"" },
		{ status == MHD_HTTP_METHOD_NOT_ALLOWED, "Allow", "GET, HEAD" },
		{ status == MHD_HTTP_SERVICE_UNAVAILABLE, "Retry-After", "2" },
	};

	for (size_t i = 0; i < BM_COUNT(headers); i++)
		if (headers[i].applies &&
		    !mhd.MHD_add_response_header(response, headers[i].name, headers[i].value))
			return false;
	add_warnings(response, request->warnings.message);
	return true;
}

static enum MHD_Result send_response(struct http_transaction *transaction, struct bm_http_client *client,
				     unsigned status)
{
	FILE *body = transaction->request.body;
	struct stat file;

	if (!body || fflush(body) || fstat(fileno(body), &file))
		return MHD_NO;

	int fd = fcntl(fileno(body), F_DUPFD_CLOEXEC, 0);
	struct MHD_Response *response =
		fd < 0 ? nullptr : mhd.MHD_create_response_from_fd64((uint64_t)file.st_size, fd);
	bool is_queued = response && add_headers(response, status, &transaction->request) &&
			 mhd.MHD_queue_response(transaction->connection, status, response);

	bm_limiter_set_sending(&transaction->http->limiter, client, (uint64_t)file.st_size);
	if (response)
		mhd.MHD_destroy_response(response);
	else if (fd >= 0)
		close(fd);
	return is_queued ? MHD_YES : MHD_NO;
}

static struct bm_http_client *get_client(struct MHD_Connection *connection)
{
	return mhd.MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
}

/* libmicrohttpd calls this after the headers, and again after the body. Responding in the first call closes
 * the connection, which discards a request body. *state is set to the route, for handle_completion(). */
static enum MHD_Result handle_request(void *context, struct MHD_Connection *connection, const char *path,
				      const char *method, const char *version, const char *, size_t *,
				      void **state)
{
	struct bm_http_server *http = context;
	struct bm_http_client *client = get_client(connection);
	struct http_transaction transaction = {
		http, connection, path, method, version, find_route(path), .request.options = http->options
	};
	bool is_first_call = !*state;

	*state = (void *)(transaction.route ?: routes);
	if (is_first_call && !has_body(&transaction))
		return MHD_YES;
	if (!client || !(transaction.request.body = bm_spool_open()))
		return MHD_NO;
	bm_limiter_set_processing(&http->limiter, client);

	int rc = validate_request(&transaction) ?: run_handler(&transaction);
	unsigned status = rc ? write_error_response(&transaction.request) : MHD_HTTP_OK;
	enum MHD_Result result = send_response(&transaction, client, status);

	if (transaction.request.body)
		fclose(transaction.request.body);
	return result;
}

static void handle_completion(void *context, struct MHD_Connection *connection, void **state,
			      enum MHD_RequestTerminationCode)
{
	struct bm_http_server *http = context;
	struct bm_http_client *client = get_client(connection);
	const struct http_route *route = *state;

	if (client)
		bm_limiter_set_idle(&http->limiter, client);
	if (route && route->request_class != BM_REQUEST_UNLIMITED)
		malloc_trim(0);
}

static void handle_connection_event(void *context, struct MHD_Connection *connection, void **client,
				    enum MHD_ConnectionNotificationCode event)
{
	struct bm_http_server *http = context;
	auto info = mhd.MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);

	if (event == MHD_CONNECTION_NOTIFY_STARTED)
		*client = bm_limiter_add_client(&http->limiter, info->connect_fd);
	else if (*client)
		bm_limiter_remove_client(&http->limiter, *client);
}

/* Uses one thread per connection, so that exports cannot delay health checks. */
static int start_daemon(struct bm_http_server *http, struct bm_error *err)
{
	const struct MHD_OptionItem options[] = {
		{ MHD_OPTION_LISTEN_SOCKET, http->listener.fd, nullptr },
		{ MHD_OPTION_CONNECTION_LIMIT, BM_CONNECTIONS_MAX, nullptr },
		{ MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BUFFER_SIZE, nullptr },
		{ MHD_OPTION_CONNECTION_TIMEOUT, SEND_IDLE_TIMEOUT, nullptr },
		{ MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)handle_connection_event, http },
		{ MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)handle_completion, http },
		{ MHD_OPTION_END, 0, nullptr },
	};

	http->daemon = mhd.MHD_start_daemon(
		MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_THREAD_PER_CONNECTION | MHD_USE_ITC, 0, nullptr,
		nullptr, handle_request, http, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
	if (!http->daemon)
		return bm_fail_errno(err, "%s: cannot start the HTTP server", http->listener.name);
	http->listener.fd = -1;
	return 0;
}

int bm_http_open(const struct bm_listen_address *address, const struct bm_auth *auth,
		 const struct bm_http_options *options, struct bm_http_server **out, struct bm_error *err)
{
	struct bm_http_server *http = malloc(sizeof(*http));
	sigset_t all_signals, previous_mask;

	if (!http)
		return bm_fail_memory(err);
	*http = (struct bm_http_server){ .auth = auth, .options = options, .listener.fd = -1 };

	int rc = bm_library_load("libmicrohttpd.so.12", MHD_FUNCTIONS, &mhd, err);

	rc = rc ?: bm_listener_open(&http->listener, address, err);
	/* New threads inherit this mask, so signals are delivered only to the calling thread. */
	sigfillset(&all_signals);
	pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask);
	rc = rc ?: bm_limiter_open(&http->limiter, err) ?: start_daemon(http, err);
	pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
	if (rc)
		bm_http_close(http);
	else
		*out = http;
	return rc;
}

const char *bm_http_get_url(const struct bm_http_server *http)
{
	return http->listener.name;
}

void bm_http_close(struct bm_http_server *http)
{
	if (!http)
		return;
	bm_limiter_close(&http->limiter);
	if (http->daemon)
		mhd.MHD_stop_daemon(http->daemon);
	bm_listener_close(&http->listener);
	free(http);
}
