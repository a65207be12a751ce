#include "exporter/optimize/subprocess.h"

#include "common/error.h"
#include "common/util.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int POLL_TIMEOUT_MS = 50;
constexpr int STATUS_EXEC_FAILED = 127;
constexpr int CHILD_FDS_MAX = BM_SUBPROCESS_FIRST_FD + BM_SUBPROCESS_FDS_MAX;

struct line_buffer {
	char text[BM_SUBPROCESS_LINE_SIZE];
	size_t length;
};

/* Runs in the child after fork(). Returns only on failure, with errno set. */
static void execute_program(const struct bm_subprocess *process, int output_fd, pid_t parent)
{
	int fds[CHILD_FDS_MAX] = { open("/dev/null", O_RDONLY | O_CLOEXEC), output_fd, output_fd };
	int fd_count = BM_SUBPROCESS_FIRST_FD + (int)process->fd_count;

	if (setpgid(0, 0) || prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
		return;
	memcpy(fds + BM_SUBPROCESS_FIRST_FD, process->fds, sizeof(process->fds));
	/* Move every source above the destinations first, so that dup2() overwrites none of them. */
	for (int i = 0; i < fd_count; i++)
		if ((fds[i] = fcntl(fds[i], F_DUPFD_CLOEXEC, CHILD_FDS_MAX)) < 0)
			return;
	for (int i = 0; i < fd_count; i++)
		if (dup2(fds[i], i) < 0)
			return;
	execvp(process->argv[0], (char *const *)process->argv);
}

/* Returns the process ID of the child once it has called exec, or -1 with errno set. */
static pid_t start_program(const struct bm_subprocess *process, int output_fd)
{
	int error_pipe[2], error = 0;
	pid_t parent = getpid();

	if (pipe2(error_pipe, O_CLOEXEC))
		return -1;

	pid_t pid = fork();

	if (!pid) {
		int error_fd = fcntl(error_pipe[1], F_DUPFD_CLOEXEC, CHILD_FDS_MAX);

		execute_program(process, output_fd, parent);
		error = errno;
		(void)!write(error_fd, &error, sizeof(error));
		_exit(STATUS_EXEC_FAILED);
	}
	if (pid < 0)
		error = errno;
	close(error_pipe[1]);
	if (pid > 0 && TEMP_FAILURE_RETRY(read(error_pipe[0], &error, sizeof(error))) > 0) {
		TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
		pid = -1;
	}
	close(error_pipe[0]);
	errno = error;
	return pid;
}

static void flush_line(struct line_buffer *line, const struct bm_logger *logger)
{
	if (line->length)
		bm_warn(logger, "%.*s", (int)line->length, line->text);
	line->length = 0;
}

/* Reads from fd once, and passes each completed line to logger. Returns false at the end of the stream. */
static bool read_lines(int fd, struct line_buffer *line, const struct bm_logger *logger)
{
	char bytes[4096];
	ssize_t size = TEMP_FAILURE_RETRY(read(fd, bytes, sizeof(bytes)));

	for (ssize_t i = 0; i < size; i++) {
		if (bytes[i] == '\n')
			flush_line(line, logger);
		else if (line->length < sizeof(line->text) - 1)
			line->text[line->length++] = bytes[i] == *BM_ERROR_LINE_BREAK ? ' ' : bytes[i];
	}
	return size > 0;
}

/* Does not reap pid, so that its process group ID cannot be reused before the group is killed. */
static bool has_exited(pid_t pid)
{
	siginfo_t info = {};

	return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOWAIT | WNOHANG) || info.si_pid;
}

/* Forwards the output of pid until it has exited. Returns false if a stop was requested first. */
static bool forward_output(const struct bm_subprocess *process, pid_t pid, int fd)
{
	struct pollfd output = { .fd = fd, .events = POLLIN };
	struct line_buffer line = {};

	while (!process->stop_requested || !atomic_load(process->stop_requested)) {
		bool is_finished = has_exited(pid), is_closed = output.fd < 0;

		/* The exit follows the end of the output closely. A descendant can keep the pipe open. */
		if (poll(&output, 1, is_finished ? 0 : is_closed ? 1 : POLL_TIMEOUT_MS) > 0) {
			if (!read_lines(fd, &line, process->output_logger))
				output.fd = -1;
		} else if (is_finished) {
			flush_line(&line, process->output_logger);
			return true;
		}
	}
	return false;
}

int bm_subprocess_run(const struct bm_subprocess *process, struct bm_error *err)
{
	const char *name = process->argv[0];
	int output_pipe[2], status = 0;

	if (pipe2(output_pipe, O_CLOEXEC))
		return bm_fail_errno(err, "%s: cannot create a pipe", name);

	pid_t pid = start_program(process, output_pipe[1]);
	int rc = pid < 0 ? bm_fail_errno(err, "%s: cannot execute", name) : 0;

	close(output_pipe[1]);
	if (!rc) {
		if (!forward_output(process, pid, output_pipe[0]))
			rc = bm_fail(err, -EINTR, "%s was interrupted", name);
		kill(-pid, SIGKILL);
		if (TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0 && !rc)
			rc = bm_fail_errno(err, "%s: cannot get the exit status", name);
	}
	close(output_pipe[0]);
	if (rc || !status)
		return rc;
	if (WIFSIGNALED(status))
		return bm_fail(err, -ECHILD, "%s was terminated by signal %d (%s)", name, WTERMSIG(status),
			       strsignal(WTERMSIG(status)));
	return bm_fail(err, -ECHILD, "%s exited with status %d", name, WEXITSTATUS(status));
}
